"""Record this commit's histories and database: `python -m tests.compat.record NAME`.

Do it for each release that changes a stored format. What is recorded is never edited.
"""

import asyncio
import gzip
import os
import re
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

from driftway.client import RunFailedError
from driftway.devserver import LocalServers
from driftway.release import Rollouts, upgrade
from tests.compat import workflows
from tests.space import Space, signal_unchecked, until

NAMESPACE = "kept_namespace"


async def parked(client, id):
    async def has_long_timer():
        timers = (await client.run(id).describe()).pending_timers
        return any(timer.fires_at.year > 2100 for timer in timers)

    await until(lambda: client.list(id=id))
    await until(has_long_timer)
    return client.run(id)


async def make_runs_of_schema_16(client):
    await client.start("Patient", id="paused", priority=5, limit_key="tenant")
    await (await parked(client, "paused")).pause("on purpose")
    await client.start("Bulky", id="bulky")
    await parked(client, "bulky")
    await (await client.start(workflows.measure, "task", id="task")).result()
    await client.run("undone-closed").retry()
    await asyncio.gather(client.run("undone-closed").result(), return_exceptions=True)


async def make_runs(space, client):
    async with space.worker(workflows, compatibility="one"):
        for kind in ("Concurrent", "Versioned", "Undone"):
            for state in ("open", "closed"):
                await client.start(kind, id=f"{kind.lower()}-{state}")
                run = await parked(client, f"{kind.lower()}-{state}")
                await run.signal("tell", "hello", message_id="hello")
                await signal_unchecked(client, run.id, "unknown", 1)
                await run.update("shout", "ho")
                if state == "closed":
                    await run.signal("go")
                    await asyncio.gather(run.result(), return_exceptions=True)
        await client.start("Family", 2, id="family")
        await parked(client, "child")
        await client.start("Remote", id="remote")
        at = datetime(2027, 3, 27, 9, tzinfo=ZoneInfo("Europe/Berlin"))
        await client.start(workflows.Noted, at, workflows.Change(phone=None), {*"abcd"}, id="noted")
        await parked(client, "noted")
        for id in ("cancelled", "terminated", "reset"):
            await client.start("Undone" if id == "cancelled" else "Patient", id=id)
            await parked(client, id)
        await client.run("terminated").terminate("by hand")
        await client.run("reset").signal("tell", "again")
        await client.run("reset").query("news")
        await client.run("reset").reset(1)
        await client.run("reset").query("news")
        await client.run("cancelled").cancel("withdrawn")
        try:
            await client.run("cancelled").result()
        except RunFailedError as error:
            assert error.status == "cancelled"
        await make_runs_of_schema_16(client)
    await upgrade(client, workflows, from_marker="one", to="two", operator="record")
    await Rollouts(client, operator="record").promote("two", force=True)
    await client.run("child").signal("tell", "unread")
    await client.start("Patient", id="unbegun")


async def record(space, folder):
    await space.migrate()
    async with space.client() as client:
        await make_runs(space, client)
        for number, run in enumerate(reversed(await client.list())):
            export = await client.run(run.id).export(generation=run.generation)
            (folder / f"{number:02}-{run.type}.json").write_bytes(
                portable(export.to_json()) + b"\n"
            )


def portable(data):
    """Without the folders of the machine that made it, which tracebacks name."""
    return re.sub(rb'(File \\*")/[^"\\]*/', rb"\1", data)


def main(name, pg_dump="pg_dump"):
    folder = Path(__file__).with_name(name)
    folder.mkdir()
    os.environ["DW_OPERATOR"] = "record"  # The action log would name this user and machine.
    with LocalServers() as servers:
        space = Space(servers, folder)
        space.namespace = space.options["namespace"] = NAMESPACE
        asyncio.run(record(space, folder))
        options = ["--inserts", "--no-owner", f"--schema={NAMESPACE}"]
        dump = subprocess.check_output([pg_dump, *options, servers.database_url])
    # Without psql's own commands, and without settings that only some servers have.
    dump = re.sub(rb"(?m)^(\\|SET \w+_timeout|-- Dumped).*\n", b"", dump)
    (folder / "database.sql.gz").write_bytes(gzip.compress(portable(dump), mtime=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
