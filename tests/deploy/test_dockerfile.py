import subprocess

from tests.deploy.files import dockerfile_stages

_, BUILD_STAGE, LAST_STAGE = dockerfile_stages()


def test_the_image_has_no_secrets_from_the_apps_folder(tmp_path):
    secrets = [".env", ".env.prod", ".git/config", "a b/.env", "lib/.git", ".driftway/dev.json"]
    kept = ["shop.py", "a b/env.py", "lib/.environment"]
    for name in secrets + kept:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for keyword, rest in BUILD_STAGE[BUILD_STAGE.index(("COPY", "--from=app / /app")) :]:
        if keyword == "RUN":
            subprocess.run(rest.replace("/app", "."), shell=True, cwd=tmp_path, check=True)

    left = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert left == set(kept)
    assert {rest.split()[0] for key, rest in LAST_STAGE if key == "COPY"} == {"--from=build"}
