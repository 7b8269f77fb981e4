"""Make the edits that `patches` advises, once a check of the edited code has passed."""

import importlib.util
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

import anyio
import msgspec
from msgspec import Struct

from driftway.client import Client
from driftway.definition import load_app
from driftway.model.config.settings import load_markers
from driftway.model.errors import UsageError
from driftway.model.names import EVERY_MARKER
from driftway.release.findings import Report
from driftway.release.patch_usage import Patch, patches
from driftway.release.stored_runs import Progress


class ManualEdit(Struct, frozen=True):
    """An edit that is safe for runs, but that must be made by hand. `patch.edit` describes it."""

    patch: Patch
    reason: str


class AppliedPatches(Struct, frozen=True, kw_only=True):
    """The result of `apply_patches`.

    ```python
    result = await apply_patches(client, "shop.orders")
    for manual in result.manual:
        print(manual.patch.location, manual.patch.edit)
    ```
    """

    edited: list[Patch]
    """The edits that are now in the source."""
    rejected: list[Patch]
    """The edits that were not kept, because the edited code failed the check."""
    manual: list[ManualEdit]
    waiting: list[Patch]
    """The change points that have no safe edit yet."""
    report: Report | None
    """The check of the edited code. None if nothing was edited, or if that code did not load."""
    error: str = ""
    """Why the edited code could not be checked."""


async def apply_patches(
    client: Client,
    app: str,
    *,
    markers: Iterable[str] | str = EVERY_MARKER,
    closed: bool = True,
    progress: Progress | None = None,
) -> AppliedPatches:
    """Make the next safe edit to each change point of `app`, a module's name or path.

    The edited code is checked in a new process, which reads its payload codec from the environment.
    No file is written unless that check passes. The options are those of `patches`.

    ```python
    result = await apply_patches(client, "shop.orders")
    print([patch.change_id for patch in result.edited])
    ```
    """
    if importlib.util.find_spec("libcst") is None:
        raise UsageError('Editing source needs libcst. Install "driftway[edit]".')
    named = ",".join(load_markers("", markers)[1])
    found = await patches(client, load_app(app), markers=named, closed=closed, progress=progress)
    calls = {(patch.location, patch.change_id): patch for patch in found}.values()
    ready = [patch for patch in calls if patch.next_step != "keep"]
    before, after, manual = _edit_files(ready)
    made = [patch for patch in ready if all(patch is not edit.patch for edit in manual)]
    report, error = await _check(client, app, named, after) if after else (None, "")
    passed = report is not None and report.ok
    if passed:
        _write(before, after)
    return AppliedPatches(
        edited=made if passed else [],
        rejected=[] if passed else made,
        manual=manual,
        waiting=[patch for patch in calls if patch.next_step == "keep"],
        report=report,
        error=error,
    )


def _edit_files(
    ready: Iterable[Patch],
) -> tuple[dict[Path, bytes], dict[Path, bytes], list[ManualEdit]]:
    """Return the contents of the files before and after the edits, and the edits left out."""
    from driftway.release import patch_edits

    by_file: defaultdict[Path, list[tuple[int, Patch]]] = defaultdict(list)
    for patch in ready:
        file, _, line = patch.location.rpartition(":")
        by_file[Path(file).resolve()].append((int(line), patch))
    before, after, manual = {}, {}, []
    for path, calls in by_file.items():
        installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        if installed or not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
            manual += [ManualEdit(p, "The file is installed or read-only.") for _, p in calls]
            continue
        before[path] = path.read_bytes()
        source, refused = patch_edits.edit(before[path], calls)
        manual += [ManualEdit(p, refused[p.change_id]) for _, p in calls if p.change_id in refused]
        if source != before[path]:
            after[path] = source
    return before, after, manual


async def _check(
    client: Client, app: str, markers: str, sources: Mapping[Path, bytes]
) -> tuple[Report | None, str]:
    """Run `dw check` as if the files had these contents. Return its report, or else its error."""
    settings = client.settings
    environment = os.environ | {
        "DW_DATABASE_URL": settings.database_url,
        "DW_REDIS_URL": settings.redis_url,
        "DW_NAMESPACE": settings.namespace,
        "DW_BLOB_URL": settings.blob_url,
        "DW_V2_CURRENT_COMPATIBILITY": settings.compatibility or "",
        "DW_V2_SUPPORTED_COMPATIBILITIES": ",".join(settings.supported),
    }
    with tempfile.NamedTemporaryFile(suffix=".json") as edits:
        edits.write(msgspec.json.encode({str(path): text for path, text in sources.items()}))
        edits.flush()
        command = [sys.executable, "-P", "-m", "driftway.cli.edited", edits.name, "check"]
        command += ["--json", "--allow-empty", f"--marker={markers}", "--", app]
        done = await anyio.run_process(command, env=environment, check=False)
    try:
        return msgspec.json.decode(done.stdout, type=Report), ""
    except msgspec.DecodeError:
        return None, (done.stderr or done.stdout).decode(errors="replace").strip()


def _write(before: Mapping[Path, bytes], after: Mapping[Path, bytes]) -> None:
    """Write all the files, or none."""
    for path in after:
        if path.read_bytes() != before[path]:
            raise UsageError(f"{path} changed during the check, so nothing was edited. Try again.")
    with ExitStack() as undo:
        for path, source in after.items():
            undo.callback(_replace, path, before[path])
            _replace(path, source)
        undo.pop_all()


def _replace(path: Path, source: bytes) -> None:
    """Replace a file in one step, so that it is never half written."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        new = Path(folder, path.name)
        new.write_bytes(source)
        shutil.copymode(path, new)
        new.replace(path)
    # Python would trust stale bytecode after an edit of the same size in the same second.
    Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
