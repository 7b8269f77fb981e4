"""Time every page of a real `dw console`, among many runs and on runs of many steps."""

import argparse
import asyncio
import html
import os
import re
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import asyncpg
import httpx
import psutil
import uvloop
from msgspec import Raw

from benchmarks.worker_setup import check_targets
from driftway.console.live import TAB_HEADER
from driftway.devserver import LocalServers
from driftway.model import events as e
from driftway.model.ids import new_id, task_key

TARGET_MS = 200
LIVE_PAGES = 20
TARGET_LIVE_PERCENT = 5
MIXES = {"mixed": 30, "sleeping": 100}
"""The percentage of runs that are open."""

# A week of runs. The oldest 2% have a compatibility marker, a type and an id prefix that no newer
# run has.
_RUNS = """
INSERT INTO driftway.runs (id, workflow_id, type, queue, marker, status, fingerprint, versions,
                           started_at, closed_at, due_at, start, outcome, block)
SELECT (lpad(to_hex((extract(epoch FROM at) * 1000)::bigint), 12, '0') || '70008000'
        || lpad(to_hex(n), 12, '0'))::uuid,
       CASE WHEN old THEN 'legacy-' ELSE 'order-' END || n,
       CASE WHEN old THEN 'Legacy' ELSE 'Type' || n % 7 END, 'queue-' || n % 3,
       CASE WHEN old THEN 'build-0' ELSE 'build-' || 1 + n * 2 / ($1 + 1) END,
       status, 'sha256:' || repeat(md5((n * 3 / ($1 + 1))::text), 2),
       CASE WHEN n % 2 = 0 THEN '{"change-1": 1}'::jsonb END, at,
       CASE WHEN NOT open THEN at + interval '1 second' END,
       CASE WHEN status = 'running' THEN at + interval '30 days' END, '{"args":[]}',
       CASE WHEN NOT open THEN '{"type":"WorkflowCompleted","result":1}' END,
       CASE WHEN status = 'blocked'
            THEN '{"error":"KeyError","message":"x","location":"a.py:1","fingerprint":""}' END
FROM generate_series(1, $1) n,
LATERAL (SELECT now() - interval '7 days' * (1 - n::float8 / $1) AS at, n <= $1 / 50 AS old,
                n % 100 < $2 AS open) facts,
LATERAL (SELECT CASE WHEN open AND $2 < 100 AND n % 997 = 0 THEN 'blocked' WHEN open THEN 'running'
                     WHEN n % 101 = 0 THEN 'failed' ELSE 'completed' END AS status) chosen
"""
_FLEET = """
INSERT INTO driftway.workers
    (id, expires_at, name, code, marker, markers, queues, workflows, fingerprints, activities)
SELECT gen_random_uuid(), now() + '1 day', 'worker-' || n, '', 'build-2', '{"",build-1,build-2}',
       ARRAY['queue-' || n % 3, 'paused'], '{Type0,Type1}', '{a,b}', '{step}'
FROM generate_series(1, 100) n;
INSERT INTO driftway.rollouts
SELECT 'queue-' || n, 'build-2', NULL, 0, '{build-1}', now() - interval '3 days'
FROM generate_series(0, 2) n;
INSERT INTO driftway.definitions (type, fingerprint, change_points)
SELECT 'Type' || t, 'sha256:' || repeat(md5(n::text), 2), '{}'
FROM generate_series(0, 6) t, generate_series(0, 99) n
"""
# A tenth of the open runs wait for an activity. A few of those are held, or have failed.
_TASKS = """
INSERT INTO driftway.tasks
    (run_id, due_at, generation, step, key, queue, marker, name, call, failure)
SELECT id, now() + CASE WHEN n % 1000 = 0 THEN interval '0' ELSE '1 day' END, 0, 1, id || '.1',
       CASE WHEN n % 1000 = 0 THEN 'paused' ELSE queue END, marker, 'step', '',
       CASE WHEN n % 997 = 0 THEN '' END
FROM (SELECT *, row_number() OVER () / 10 AS n, row_number() OVER () % 10 AS tenth
      FROM driftway.runs WHERE closed_at IS NULL) r WHERE tenth = 0;
INSERT INTO driftway.limits (queue, concurrency) VALUES ('paused', 0)
"""
_LONG_RUN = """
INSERT INTO driftway.runs (id, workflow_id, type, queue, marker, started_at, seq, versions)
VALUES ($1, $2, 'Type0', 'queue-0', 'build-2', now(), $3, '{"change-1": 1}')
"""
_CHILDREN = """
INSERT INTO driftway.runs
    (id, workflow_id, type, queue, marker, started_at, parent, parent_generation, parent_step)
SELECT ('00000000-0000-7000-8000-' || lpad(to_hex(n), 12, '0'))::uuid, 'child-' || n, 'Type0',
       'queue-0', 'build-2', now(), $1, 0, n FROM generate_series(1, $2) n
"""
_ARGS = Raw(b'[{"order":"order-123456","amount":1250,"currency":"EUR"}]')
_TASK_COLUMNS = ("run_id", "due_at", "generation", "step", "key", "queue", "marker", "name", "call")
_NEXT = re.compile(r'href="([^"]*)" data-unfinished')


def _histories(steps: int) -> dict[str, list[list[e.Event]]]:
    """Return histories of open runs.

    Each has its version marker last, where it is slowest to find.
    """
    each = range(1, steps + 1)
    scheduled = [e.ActivityScheduled(n, "step", _ARGS) for n in each]
    done = [e.ActivityCompleted(n, _ARGS) for n in each]
    timers = [[e.TimerFired(n), e.TimerStarted(n + 1, 60)] for n in range(1, steps)]
    histories: dict[str, list[list[e.Event]]] = {
        "sequence": [scheduled[:1], *map(list, zip(done, scheduled[1:], strict=False))],
        "fan-out": [scheduled, *(done[n : n + 500] for n in range(0, steps // 2, 500))],
        "timers": [[e.TimerStarted(1, 60)], *timers],
        "many-timers": [[e.TimerStarted(n, n) for n in each]],
        "children": [
            [e.ChildStarted(n, "Type0", _ARGS, f"child-{n}", new_id(), "q", "cancel") for n in each]
        ],
    }
    for name, turns in histories.items():
        started = e.WorkflowStarted(name, name, "Type0", "queue-0", _ARGS, "build-2", None, 1)
        turns[0] = [started, *turns[0]]
        turns[-1].append(e.VersionMarkerRecorded("change-1", 1, -1, 1, "patched"))
    return histories


async def fill(url: str, runs: int, open_percent: int, steps: int) -> None:
    postgres = await asyncpg.connect(url)
    await postgres.execute(_RUNS, runs, open_percent)
    await postgres.execute(_FLEET)
    await postgres.execute(_TASKS)
    for name, turns in _histories(steps).items():
        id, now = new_id(), datetime.now(UTC)
        await postgres.execute(_LONG_RUN, id, name, len(turns))
        await postgres.copy_records_to_table(
            "history",
            schema_name="driftway",
            columns=("run_id", "at", "seq", "events"),
            records=[(id, now, seq, e.to_text(turn)) for seq, turn in enumerate(turns, 1)],
        )
        await postgres.execute(_CHILDREN, id, steps if name == "children" else 0)
        waiting = range(steps // 2 + 1, steps + 1) if name == "fan-out" else ()
        await postgres.copy_records_to_table(
            "tasks",
            schema_name="driftway",
            columns=_TASK_COLUMNS,
            records=[
                (id, now, 0, n, task_key(id, 0, n, None), "queue-0", "", "step", "")
                for n in waiting
            ],
        )
    await postgres.execute("VACUUM ANALYZE")
    await postgres.execute("CHECKPOINT")
    await postgres.close()


def addresses(steps: int) -> Iterator[str]:
    yield from ("/", "/?period=7d", "/versions", "/rollouts", "/workers", "/runs")
    for query in (
        *(f"status={status}" for status in ("running", "blocked", "completed", "failed")),
        *("status=terminated", "type=Legacy", "queue=none", "compatibility=build-0"),
        *("id_prefix=order-", "id_prefix=legacy-", "id_prefix=order-9999"),
        *("change=change-1&version=-1", "change=change-1&version=2"),
        *("open=yes", "open=yes&type=Legacy", "open=yes&queue=queue-1&compatibility=build-0"),
        *("open=yes&type=Type1&fingerprint=-", "activity_queue=queue-1", "activity_queue=paused"),
        *("activity_state=retrying", "activity_state=set+aside", "backlog=yes", "unserved=yes"),
        "activity_queue=paused&activity_state=held+by+a+limit",
        "unserved=yes&queue=queue-1&compatibility=build-0",
    ):
        yield f"/runs?{query}"
    yield from ("/runs/legacy-1", "/actions/signal?id=sequence", "/event?id=fan-out&at=1.1")
    for name in ("sequence", "timers", "fan-out", "many-timers", "children"):
        middle = steps // 2 if name in ("sequence", "timers") else f"1.{steps // 2}"
        for query in ("", "?from=1", f"?from={middle}", "?events=ActivityFailed"):
            yield f"/runs/{name}{query}"


class PageTimer:
    def __init__(
        self, url: str, token: str, console: psutil.Process, postgres: psutil.Process
    ) -> None:
        headers = {"authorization": f"Bearer {token}"}
        self._http = httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False)
        self._console, self._postgres = console, postgres

    def _cpu(self, *roots: psutil.Process) -> float:
        """Return the CPU seconds of process trees: by default, the console's and Postgres's."""
        total = 0.0
        for root in roots or (self._console, self._postgres):
            for process in (root, *root.children()):
                try:
                    total += sum(process.cpu_times()[:4])
                except psutil.NoSuchProcess:
                    continue
        return total

    def get(self, address: str) -> tuple[str, float]:
        began = time.perf_counter()
        response = self._http.get(address).raise_for_status()
        return response.text, 1000 * (time.perf_counter() - began)

    def measure(self, address: str, repeat: int) -> tuple[float, ...]:
        """Return the first, median and worst response times, CPU for each, and the total time."""
        began = time.perf_counter()
        page, first = self.get(address)
        times, rows = [first], page.count('class="id"')
        while (more := _NEXT.search(page) if rows < 50 else None) or "data-counting" in page:
            time.sleep(0 if more else 0.1)
            page, ms = self.get(html.unescape(more[1]) if more else address)
            times.append(ms)
            rows += page.count('class="id"')
        complete, before = 1000 * (time.perf_counter() - began), self._cpu()
        again = [self.get(address)[1] for _ in range(repeat)]
        cpu = 1000 * (self._cpu() - before) / repeat
        return first, statistics.median(again), max(times + again), cpu, complete

    def live_load(self, seconds: float) -> float:
        """Keep pages open as console.js does, and return Postgres's use of a core, in percent."""
        pages = ["/", "/?period=7d", "/versions", "/rollouts", "/workers"] * 2
        pages += [f"/runs/{name}" for name in ("sequence", "timers", "fan-out", "children")]
        pages += [f"/runs/legacy-{n + 1}" for n in range(LIVE_PAGES - len(pages))]

        def keep_open(until: float) -> None:
            while (began := time.monotonic()) < until:
                for tab, address in enumerate(pages):
                    self._http.get(address, headers={TAB_HEADER: str(tab)}).raise_for_status()
                time.sleep(max(0, began + 2 - time.monotonic()))

        keep_open(time.monotonic() + min(seconds, 6))  # Opening them is not part of the cost.
        began, before = time.monotonic(), self._cpu(self._postgres)
        keep_open(began + seconds)
        return 100 * (self._cpu(self._postgres) - before) / (time.monotonic() - began)


@contextmanager
def console(runs: int, open_percent: int, steps: int) -> Iterator[PageTimer]:
    with LocalServers() as servers:
        env = {name: value for name, value in os.environ.items() if not name.startswith("DW_")}
        env |= {"DW_DATABASE_URL": servers.database_url, "DW_REDIS_URL": servers.redis_url}
        env["DW_CONSOLE_TOKEN"] = token = secrets.token_hex()
        dw = [sys.executable, "-m", "driftway.cli"]
        subprocess.run([*dw, "db:migrate"], env=env, check=True, stdout=subprocess.DEVNULL)
        uvloop.run(fill(servers.database_url, runs, open_percent, steps))
        postmaster = asyncio.run(postmaster_of(servers.database_url))
        command = [*dw, "console", "--port", "0", "--log-level", "warning"]
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout is not None
                url = server.stdout.readline().split()[-1]
                timer = PageTimer(url, token, psutil.Process(server.pid), postmaster)
                timer.get("/static/icon.svg")
                yield timer
            finally:
                server.terminate()


async def postmaster_of(url: str) -> psutil.Process:
    postgres = await asyncpg.connect(url)
    try:
        return psutil.Process(psutil.Process(postgres.get_server_pid()).ppid())
    finally:
        await postgres.close()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.console", description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000, help="1,000,000 by default")
    parser.add_argument("--steps", type=int, default=50_000, help="50,000 by default")
    parser.add_argument("--repeat", type=int, default=10, help="loads of each page")
    parser.add_argument("--live", type=float, default=180, help="seconds of live pages; 0 for none")
    parser.add_argument("--mix", choices=MIXES, action="append", help="by default, both")
    options = parser.parse_args()
    if min(options.runs, options.steps) < 100 or options.repeat < 1:
        parser.error("--runs and --steps must be 100 or more, and --repeat 1 or more")
    verdicts = {}
    for mix in options.mix or MIXES:
        heads = ("first", "median", "worst", "CPU", "total")
        print(f"\n{f'{options.runs:,} runs, {mix} (ms)':44}", *(f"{h:>7}" for h in heads))
        worst = 0.0
        with console(options.runs, MIXES[mix], options.steps) as timer:
            for address in addresses(options.steps):
                figures = timer.measure(address, options.repeat)
                print(f"{address:44}", *(f"{ms:7.0f}" for ms in figures), flush=True)
                worst = max(worst, figures[2])
            if options.live > 0:
                load = timer.live_load(options.live)
                target = f"{LIVE_PAGES} live pages under {TARGET_LIVE_PERCENT}% of a core"
                verdicts[f"{mix}: {target}: {load:.1f}"] = load < TARGET_LIVE_PERCENT
        verdicts[f"{mix}: every answer under {TARGET_MS} ms: {worst:.0f}"] = worst < TARGET_MS
    check_targets(verdicts)


if __name__ == "__main__":
    main()
