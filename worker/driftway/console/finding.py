"""The run that an address means."""

from uuid import UUID

from driftway.client.errors import not_found
from driftway.console import forms
from driftway.model.errors import UsageError
from driftway.model.names import check_name
from driftway.store.database import Database
from driftway.store.reads import run_rows
from driftway.store.reads.run_rows import RunRow


async def find(database: Database, id: str, query: forms.Values) -> tuple[RunRow, RunRow]:
    """The run, and the last of its chain. An id can be used again, so `run` may pick one."""
    id, run_id = check_name(id, "workflow id"), forms.text(query, "run")
    chain, generation = None, None
    if run_id is not None:
        head, _, tail = run_id.partition(".")
        try:
            chain, generation = str(UUID(head)), int(tail or 0)
        except ValueError:
            raise UsageError(
                f"{run_id!r:.80} is not a run id. Leave it out for the latest."
            ) from None
    run = last = await run_rows.find(database, id, chain)
    if last is not None and generation not in (None, last.generation):
        assert generation is not None
        is_earlier = 0 <= generation < last.generation
        run = (
            await run_rows.find_filed(database, id, last.chain, generation) if is_earlier else None
        )
    if run is None or last is None or run.workflow_id != id:
        raise not_found(id)
    return run, last
