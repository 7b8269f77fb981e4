"""Check that one worker, on its defaults, finishes heavy loads under a 1 GiB memory cap.

The worker is killed when its resident memory reaches the cap, as it would be in a container.
"""

import argparse
import asyncio
import base64
import os
import time
from contextlib import nullcontext

import psutil
import uvloop

from benchmarks import memory_loads
from benchmarks.engine import clear_settings, worker
from benchmarks.memory_loads import LOADS, pipeline
from benchmarks.object_server import s3_server
from benchmarks.worker_setup import check_targets
from driftway.client import Client
from driftway.devserver import LocalServers
from driftway.model.limits import MIB
from driftway.store import schema
from driftway.store.database import Database

_SAMPLE_SECONDS = 0.01
_LOAD_SECONDS = 1800


def watch(process: psutil.Process, cap: int, load: asyncio.Task[None]) -> int:
    """Return the process's peak memory until the load ends. Kill it if it reaches the cap."""
    peak = 0
    while not load.done() and process.status() != psutil.STATUS_ZOMBIE:
        if (peak := max(peak, process.memory_info().rss)) >= cap:
            process.kill()
            break
        time.sleep(_SAMPLE_SECONDS)
    return peak


async def check(servers: LocalServers, name: str, cap: int, count: int) -> tuple[str, bool]:
    async with Client(database_url=servers.database_url, redis_url=servers.redis_url) as client:
        database = Database(client.settings, retry_seconds=0)
        await schema.migrate(database)
        await database.close()
        urls = {"DW_DATABASE_URL": servers.database_url, "DW_REDIS_URL": servers.redis_url}
        command = ["driftway.cli", "worker", memory_loads.__name__, "--log-level=warning"]
        with worker(*command, **urls) as child:
            began = time.monotonic()
            work = pipeline(client, count) if name == "pipeline" else LOADS[name](client)
            load = asyncio.create_task(asyncio.wait_for(work, _LOAD_SECONDS))
            peak = await asyncio.to_thread(watch, psutil.Process(child.pid), cap, load)
            load.cancel()
            [error] = await asyncio.gather(load, return_exceptions=True)
            figures = f"peak {peak // MIB} MiB, {time.monotonic() - began:.0f} s"
    if error is not None:
        figures += ", the worker died" if load.cancelled() else f", {error!r}"
    return f"{str(LOADS[name].__doc__).format(count=count)}: {figures}", error is None


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/memory", description=__doc__)
    parser.add_argument("--only", action="append", choices=LOADS, help="all the loads by default")
    parser.add_argument("--cap", type=int, default=1024, help="in MiB; 1,024 by default")
    parser.add_argument("--encrypt", action="store_true", help="encrypt every payload")
    parser.add_argument("--count", type=int, default=100, help="the values in the pipeline load")
    parser.add_argument("--s3", action="store_true", help="keep blobs on a local S3 server")
    options = parser.parse_args()
    clear_settings()
    if options.encrypt:
        os.environ["DW_PAYLOAD_CODEC"] = "driftway.extras.encryption:Encryption"
        os.environ["DW_PAYLOAD_KEYS"] = base64.b64encode(os.urandom(32)).decode()
    verdicts = []
    for name in options.only or LOADS:
        with LocalServers() as servers, s3_server() if options.s3 else nullcontext("") as bucket:
            os.environ["DW_BLOB_URL"] = bucket
            print(f"Running {name}", flush=True)
            verdicts.append(uvloop.run(check(servers, name, options.cap * MIB, options.count)))
    check_targets(dict(verdicts))


if __name__ == "__main__":
    main()
