"""Reading a loaded module's source, and checking that it matches the code that is running."""

from __future__ import annotations

import ast
import io
import linecache
import re
import tokenize
import warnings
from contextlib import suppress
from functools import cached_property
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from types import CodeType
from typing import Any

from driftway.definition.outline import Outline, outline
from driftway.definition.syntax import Code, Syntax
from driftway.model.errors import DefinitionError
from driftway.model.locations import format_location

Namespace = dict[str, Any]

# Cached in the module's own globals, so that it lives as long as the code does: a module that was
# loaded by path, or replaced by a later build, is not in `sys.modules`.
_CACHE_NAME = "__driftway_sources__"

OPT_OUT = "# driftway: allow"
_OPT_OUT = re.compile(r"#\s*driftway\s*:\s*allow\b", re.IGNORECASE)


class Source:
    """One source file of one loaded module. It is read and parsed once."""

    def __init__(self, namespace: Namespace, filename: str) -> None:
        self.namespace = namespace
        self.filename = filename
        self.spec = namespace.get("__spec__")
        self.text = _read(namespace, filename)
        """Empty if there is no source."""
        self._outlines: dict[ast.AST, Outline] = {}

    def decoded(self) -> str:
        return decode_source(self.text) if isinstance(self.text, bytes) else self.text

    @staticmethod
    def of(namespace: Namespace, code: CodeType | None = None) -> Source:
        """Return a module's source. `code` identifies the cell in a notebook, which has no file."""
        filename = namespace.get("__file__") or (code.co_filename if code else "")
        cached: dict[str, Source] = namespace.setdefault(_CACHE_NAME, {})
        source = cached.get(filename)
        if (
            source is None
            or source.namespace is not namespace
            or source.spec is not namespace.get("__spec__")  # A reload makes a new spec.
        ):
            source = Source(namespace, filename)
            namespace[_CACHE_NAME] = {**cached, filename: source}
        return source

    @cached_property
    def syntax(self) -> Syntax:
        try:
            return Syntax(self.text, self.filename)
        except (SyntaxError, ValueError):
            raise self._file_changed_error(1) from None

    @cached_property
    def opted_out(self) -> frozenset[int]:
        """The lines of every statement that carries the `# driftway: allow` comment."""
        text = self.decoded()
        if not _OPT_OUT.search(text):
            return frozenset()
        lines: set[int] = set()
        first, marked = 0, False
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.COMMENT:
                marked |= bool(first and _OPT_OUT.search(token.string))
            elif token.type == tokenize.NEWLINE:
                lines.update(range(first, token.end[0] + 1) if marked else ())
                first, marked = 0, False
            elif token.string.strip():
                first = first or token.start[0]
        return frozenset(lines)

    def outline(self, node: Code) -> Outline:
        if node not in self._outlines:
            self._outlines[node] = outline(node, self.syntax)
        return self._outlines[node]

    def location(self, node: ast.expr | ast.stmt) -> str:
        return format_location(self.filename, node.lineno)

    def holds(self, code: CodeType) -> bool:
        """Return whether `code` is from this file.

        Generated methods, as in a dataclass, are not.
        """
        return bool(self.text) and Path(code.co_filename).name == Path(self.filename).name

    def find(self, code: CodeType) -> list[Code]:
        """Return the `def` or lambda that was compiled to `code`."""
        if not self.holds(code):
            return []
        key = code.co_name, code.co_firstlineno
        if self._compiled is not None and not any(
            _same(code, compiled) for compiled in self._compiled.get(key, ())
        ):
            raise self._file_changed_error(code.co_firstlineno)
        nodes = self.syntax.functions.get(key, [])
        if len(nodes) > 1:  # Several lambdas on one line, beside or inside each other.
            depth = code.co_qualname.count("<lambda>")
            return [
                node for node in nodes if _spans(node, code) and self._lambdas_around(node) == depth
            ] or nodes
        return nodes

    def _lambdas_around(self, node: Code) -> int:
        count, scope = 0, self.syntax.inner[node]
        while scope.parent is not None:
            count += isinstance(scope.node, ast.Lambda)
            scope = scope.parent
        return count

    @cached_property
    def _compiled(self) -> dict[tuple[str, int], list[CodeType]] | None:
        """What the text compiles to, or None where an import hook may have rewritten the code."""
        loader = self.namespace.get("__loader__")
        if not isinstance(loader, SourceFileLoader) or loader.path != self.filename:
            return None
        try:
            with warnings.catch_warnings(action="ignore"):
                if type(loader) is not SourceFileLoader and not self._is_left_alone_by(loader):
                    return None
                # Cached bytecode comes first: another patch release of Python may have written it.
                module = loader.get_code(loader.name) if self._bytecode_is_current() else None
                pending = [module or compile(self.text, self.filename, "exec", dont_inherit=True)]
        except (SyntaxError, ValueError):
            raise self._file_changed_error(1) from None
        compiled: dict[tuple[str, int], list[CodeType]] = {}
        while pending:
            code = pending.pop()
            compiled.setdefault((code.co_name, code.co_firstlineno), []).append(code)
            pending += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        return compiled

    def _is_left_alone_by(self, hook: SourceFileLoader) -> bool:
        """Return whether an import hook that rewrites code as it compiles it skips this file.

        Some load every module and rewrite only a few. Importing FastMCP installs such a hook.
        """
        if type(hook).source_to_code is SourceFileLoader.source_to_code:
            return False  # If it rewrites code, it does so somewhere else.
        plain = compile(self.text, self.filename, "exec", dont_inherit=True)
        return hook.source_to_code(self.text, self.filename) == plain

    def _bytecode_is_current(self) -> bool:
        """Return whether to trust the `.pyc`. Python misses a same-size edit in the same second."""
        path, cache = Path(self.filename), getattr(self.spec, "cached", None)
        try:
            if cache is None or path.read_bytes() != self.text:
                return False
            return not 0 < path.stat().st_mtime - Path(cache).stat().st_mtime < 1
        except OSError:
            return False

    def _file_changed_error(self, line: int) -> DefinitionError:
        return DefinitionError(
            f"{format_location(self.filename, line)}: the file has changed since it was imported, "
            "so it is not the code that would run. Restart the process; if that does not help, "
            "delete the __pycache__ folder beside it."
        )


def _same(running: CodeType, compiled: CodeType) -> bool:
    # Decorators such as `types.coroutine` set flags on the code that they are given.
    return running == compiled or running.replace(co_flags=compiled.co_flags) == compiled


def _spans(node: Code, code: CodeType) -> bool:
    """Return whether all of the code's instructions come from the text of `node`."""
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    return all(
        start <= (line, column or 0) and (end_line, end_column) <= end
        for line, end_line, column, end_column in code.co_positions()
        if line and end_line and end_column and (line, column) != (end_line, end_column)
    )


def _read(namespace: Namespace, filename: str) -> str | bytes:
    """Read the source as bytes if possible, so that the parser applies a BOM or a coding line."""
    if not filename or filename in ("<string>", "<stdin>") or filename.endswith((".pyc", ".so")):
        return ""
    loader = namespace.get("__loader__")
    with suppress(OSError):
        if isinstance(loader, SourceFileLoader):
            return loader.get_data(filename)  # A subclass may import other text than the file's.
        return Path(filename).read_bytes()
    # Zip files, notebooks and doctests.
    return "".join(linecache.getlines(filename, namespace))
