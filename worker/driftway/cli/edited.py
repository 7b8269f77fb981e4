"""`python -m driftway.cli.edited EDITS COMMAND...` runs `dw` as if some files had been edited.

`dw patches --apply` checks its edits this way, so that unchecked code is never in the user's files.
EDITS is a JSON file that maps paths to their new contents.
"""

import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

import msgspec

from driftway.cli.main import main


class _EditedLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_data(self, path: str) -> bytes:
        return self._source if path == self.path else super().get_data(path)

    def get_code(self, fullname: str) -> CodeType:
        # Cached bytecode belongs to the file on disk, so it is neither read nor written.
        return compile(self._source, self.path, "exec", dont_inherit=True)


class _EditedFinder:
    """Asks the other finders, and swaps the loader of a module whose file has an edit."""

    def __init__(self, sources: Mapping[str, bytes]) -> None:
        self._sources = sources

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.origin is not None and spec.has_location:
            source = self._sources.get(str(Path(spec.origin).resolve()))
            if source is not None:
                spec.loader = _EditedLoader(name, spec.origin, source)
        return spec


if __name__ == "__main__":
    edits = msgspec.json.decode(Path(sys.argv.pop(1)).read_bytes(), type=dict[str, bytes])
    sys.meta_path.insert(0, _EditedFinder(edits))
    main()
