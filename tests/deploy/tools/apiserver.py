"""A real kube-apiserver and etcd on loopback. There is no kubelet, so no pod ever starts."""

import json
import secrets
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

START_SECONDS = 120


class Kubectl:
    """kubectl with a configuration of its own, so that it never reaches a developer's cluster."""

    def __init__(self, folder, port, token):
        cluster = {
            "server": f"https://127.0.0.1:{port}",
            "certificate-authority": str(folder / "apiserver.crt"),
        }
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        self._command = ["kubectl", f"--kubeconfig={folder}/kubeconfig", f"--cache-dir={folder}"]

    def __call__(self, *args, objects=()):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects)})
        return subprocess.run([*self._command, *args], input=listed, capture_output=True, text=True)

    def ok(self, *args, objects=()):
        done = self(*args, objects=objects)
        assert done.returncode == 0, done.stderr
        return done.stdout


def _free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


@contextmanager
def _running(log, *command):
    with log.open("ab") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def api_server(folder):
    """Start the servers, and yield a `Kubectl` for them."""
    etcd_port, peer_port, port = _free_ports(3)
    etcd_url, peer_url = (f"http://127.0.0.1:{one}" for one in (etcd_port, peer_port))
    token, key, log = secrets.token_hex(), folder / "accounts.key", folder / "servers.log"
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    key.write_bytes(
        ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    etcd = [
        "etcd",
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
        f"--listen-peer-urls={peer_url}",
    ]
    apiserver = [
        "kube-apiserver",
        f"--etcd-servers={etcd_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # The reconciler refuses a loopback address.
        f"--secure-port={port}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.0.0.0/24",
        f"--service-account-issuer=https://127.0.0.1:{port}",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--disable-admission-plugins=ServiceAccount",  # No controller creates the default account.
    ]
    kubectl = Kubectl(folder, port, token)
    with _running(log, *etcd) as store, _running(log, *apiserver) as server:
        give_up = time.monotonic() + START_SECONDS
        while kubectl("get", "--raw=/readyz").returncode:
            alive = store.poll() is None and server.poll() is None
            assert alive and time.monotonic() < give_up, log.read_text()[-4000:]
            time.sleep(0.5)
        yield kubectl
