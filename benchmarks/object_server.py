"""A real S3 server on loopback, for tests and benchmarks: SeaweedFS, from conda-forge."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from driftway.devserver import fetch_main
from driftway.devserver.account import Account, postgres_account
from driftway.devserver.keeper import Keeper
from driftway.devserver.paths import cache_folder, make_scratch_folder
from driftway.devserver.server import START_SECONDS

KEY, SECRET = "dummy-key-id", "dummy+secret/key"
_PORTS = ("master.port", "volume.port", "filer.port", "s3.port")


def _program() -> str:
    if found := shutil.which("weed"):
        return found
    prefix = cache_folder(postgres_account()) / "deployments" / "seaweedfs"
    prefix.parent.mkdir(mode=0o755, exist_ok=True)
    script = fetch_main.__file__
    subprocess.run(
        [sys.executable, "-P", script, "seaweedfs", prefix, prefix / ".complete"], check=True
    )
    return str(prefix / "bin" / "weed")


def _free_ports() -> dict[str, int]:
    with ExitStack() as held:
        return {
            name + kind: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in _PORTS
            for kind in ("", ".grpc")
        }


@contextmanager
def s3_server() -> Iterator[str]:
    """Yield the `DW_BLOB_URL` of an empty bucket. The server and its data go at the end."""
    from obstore.exceptions import BaseError
    from obstore.store import S3Store

    program, ports = _program(), _free_ports()
    folder = make_scratch_folder(Account())
    keeper = Keeper(folder)
    try:
        login = {"accessKey": KEY, "secretKey": SECRET}
        identity = {"name": "test", "credentials": [login], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = {
            **ports,
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 4096,
            "volume.max": 100,
            "filer.localSocket": folder / "filer.socket",
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.localSocket": folder / "s3.socket",
            "s3.port.iceberg": 0,
        }
        server = keeper.spawn(
            [program, f"-logdir={folder}", "server", *(f"-{k}={v}" for k, v in flags.items())],
            log=folder / "server.log",
            account=Account(),
            stop_signal=signal.SIGKILL,
        )
        endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        bucket = S3Store(
            "blobs",
            endpoint=endpoint,
            access_key_id=KEY,
            secret_access_key=SECRET,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                bucket.put("ready", b"yes")  # An administrator's first upload creates the bucket.
                break
            except (BaseError, OSError):
                if server.status() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"SeaweedFS failed: {server.failure_reason()}") from None
                time.sleep(0.2)
        yield f"s3://blobs/dw?endpoint={endpoint}&access_key_id={KEY}&secret_access_key={SECRET}"
    finally:
        keeper.close()
