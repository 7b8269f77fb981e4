"""The manifests, applied to a real API server. Run it with scripts/check-deploy."""

import json
import shutil
import uuid

import pytest
import yaml

from tests.deploy.files import ROOT
from tests.deploy.tools.apiserver import api_server

pytestmark = pytest.mark.timeout(300)

MANIFESTS = ROOT / "deploy/kubernetes"
LONGEST_KEDA_NAME = 63


def keda_kind(kind):
    """A stand-in for one of KEDA's definitions, which accepts any fields."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.keda.sh"},
        "spec": {
            "group": "keda.sh",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("cluster")) as kubectl:
        kinds = map(keda_kind, ["ScaledObject", "TriggerAuthentication"])
        kubectl.ok("create", "-f-", objects=kinds)
        kubectl.ok("wait", "--for=condition=Established", "--timeout=2m", "crd", "--all")
        yield kubectl


@pytest.fixture
def restricted(kubectl):
    """The options that apply objects strictly, in a new namespace under `restricted`."""
    name = uuid.uuid4().hex
    # `enforce` looks only at pods. `warn` also looks at the templates in Deployments and Jobs.
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    space = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
    kubectl.ok("create", "-f-", objects=[space])
    return f"--namespace={name}", "--validate=strict", "--warnings-as-errors"


def pods_of(objects):
    """The pods that the controllers would create."""
    for one in objects:
        if template := one["spec"].get("template"):
            metadata = template.get("metadata", {}) | {"name": one["metadata"]["name"]}
            yield {"apiVersion": "v1", "kind": "Pod", **template, "metadata": metadata}


def test_both_waves_and_their_pods_are_admitted(kubectl, restricted):
    applied = json.loads(kubectl.ok("apply", "-k", MANIFESTS, "-ojson", *restricted))["items"]
    created = kubectl.ok("create", "-f-", *restricted, objects=pods_of(applied))
    assert len(created.splitlines()) == 8  # Two queues and two jobs in each wave.
    kubectl.ok("apply", "-k", MANIFESTS, *restricted)


@pytest.mark.parametrize(
    "sha", ["1234567", "0123456", "1234e56", "7" * 40, "9fceb02d0ae598e95dc970b74767f19372d61af8"]
)
def test_a_git_sha_works_as_a_marker(kubectl, restricted, tmp_path, sha):
    waves = shutil.copytree(MANIFESTS, tmp_path / "kubernetes") / "waves"
    (waves / sha).mkdir()
    green = (waves / "green/kustomization.yaml").read_text()
    (waves / sha / "kustomization.yaml").write_text(green.replace("green", sha))
    applied = json.loads(kubectl.ok("apply", "-k", waves / sha, "-ojson", *restricted))["items"]

    assert {one["metadata"]["labels"]["driftway/marker"] for one in applied} == {sha}
    containers = [pod["spec"]["containers"][0] for pod in pods_of(applied)]
    assert {container["image"] for container in containers} == {f"shop:{sha}"}
    assert all(
        {"name": "DW_V2_CURRENT_COMPATIBILITY", "value": sha} in c["env"] for c in containers
    )
    scalers = [one["spec"] for one in applied if one["kind"] == "ScaledObject"]
    assert all(one["triggers"][0]["metadata"]["query"].endswith(f"'{sha}')") for one in scalers)
    names = {one["advanced"]["horizontalPodAutoscalerConfig"]["name"] for one in scalers}
    assert names == {f"driftway-default-{sha}", f"driftway-labels-{sha}"}
    assert max(map(len, names)) <= LONGEST_KEDA_NAME


@pytest.mark.parametrize(
    ("right", "wrong", "refusal"),
    [
        ("runAsNonRoot: true", "runAsNonRoot: false", "violate PodSecurity"),
        ("readinessProbe:", "readynessProbe:", "unknown field"),
        ("driftway/marker: green", "driftway/marker: 1234567", "cannot unmarshal number"),
        ("driftway-check-green", "x" * 64, "no more than 63"),
    ],
)
def test_the_server_refuses_a_faulty_manifest(kubectl, restricted, right, wrong, refusal):
    built = kubectl.ok("kustomize", MANIFESTS / "waves/green")
    done = kubectl(
        "create", "-f-", *restricted, objects=yaml.safe_load_all(built.replace(right, wrong))
    )
    assert done.returncode and refusal in done.stderr
