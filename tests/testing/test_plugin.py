import os
import subprocess
import sys

THEIRS = """
import pytest

@pytest.fixture
def workflow_env():
    return "theirs"
"""
TEST = """
import sys

def test_unrelated(workflow_env):
    assert workflow_env == "theirs"
    loaded = {name for name in sys.modules if name.startswith(("driftway", "asyncpg", "uvloop"))}
    assert loaded == {"driftway", "driftway.testing", "driftway.testing.plugin"}
"""


def test_an_unrelated_project_loads_no_engine_and_keeps_its_fixtures(tmp_path):
    (tmp_path / "theirs.py").write_text(THEIRS)
    (tmp_path / "test_unrelated.py").write_text(TEST)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "theirs", "-p", "driftway"],
        cwd=tmp_path,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
