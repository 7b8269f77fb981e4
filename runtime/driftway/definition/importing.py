"""Importing the application modules that are named on a command line."""

import importlib
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

import driftway
from driftway.definition.app import App
from driftway.definition.app_modules import submodule_names
from driftway.model.config.plugins import set_up_app
from driftway.model.errors import DriftwayError, UsageError

_INTERNAL_FRAMES = (
    "<frozen importlib",
    *(f"{folder}{os.sep}" for folder in (*importlib.__path__, *driftway.__path__)),
)


class AppImportError(DriftwayError):
    """The user's module raised while it was imported."""

    def __init__(self, message: str, user_traceback: str = "") -> None:
        super().__init__(message)
        self.user_traceback = user_traceback
        """The traceback as Python prints it, with the user's frames only."""


def load_app(spec: str) -> App:
    """Import modules or packages from the current folder, and collect what they serve.

    ```python
    load_app("shop.orders")
    load_app("shop/orders.py")
    load_app("billing,shipping.flows")
    ```
    """
    modules = [_load_module(part) for part in split_app(spec)]
    for module in modules:
        for name in submodule_names(module):
            _import(name, name)
    return App.of(*modules)


def split_app(spec: str) -> list[str]:
    """Return the names and paths in a list with commas. A path that has a comma stays whole."""
    spec = spec.strip()
    parts = [part.strip() for part in spec.split(",") if part.strip()]
    return parts if parts and not os.access(spec, os.F_OK) else [spec]


def _load_module(spec: str) -> ModuleType:
    root, name = _locate(spec)
    # First, so that the user's `worker.py` wins over an installed module of that name.
    for folder in (str(Path.cwd()), str(root)):
        if sys.path[:1] != [folder]:
            sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
    importlib.invalidate_caches()
    _refuse_if_shadowed(root, name)
    return _import(name, spec)


def _locate(spec: str) -> tuple[Path, str]:
    """Return the folder to import from, and the module's name."""
    here = Path.cwd()
    is_path = "/" in spec or (spec.endswith(".py") and not (here / spec[:-3] / "py.py").is_file())
    if not is_path:
        if not all(
            part.replace("-", "_").isidentifier() or part.isalnum() for part in spec.split(".")
        ):
            raise UsageError(
                f"{spec!r} is not a module name. Name the module that has your workflows, "
                "such as shop.orders or shop/orders.py."
            )
        return here, spec
    path = Path(os.path.normpath(here / spec))
    if not path.exists() and not path.with_name(f"{path.name}.py").is_file():
        raise UsageError(f"There is no file {spec} in {here}. Check the path and the folder.")
    if path.suffix == ".py":
        path = path.parent if path.stem == "__init__" else path.with_suffix("")
    if not path.name or "." in path.name:
        raise UsageError(
            f"{spec} cannot be imported. Name a .py file with no other dot in its name."
        )
    root = here
    if here not in path.parents or "." in str(path.relative_to(here)):
        root = path.parent
        while (root / "__init__.py").exists() and root != root.parent:
            root = root.parent
    return root, ".".join(path.relative_to(root).parts)


def _refuse_if_shadowed(root: Path, name: str) -> None:
    """Refuse a name such as `queue`, for which Python would return an already loaded module."""
    top = name.partition(".")[0]
    if top not in sys.modules:
        return
    loaded = getattr(sys.modules[top], "__file__", None)
    files = [file for file in (root / top / "__init__.py", root / f"{top}.py") if file.is_file()]
    if files and (loaded is None or Path(loaded).resolve() != files[0].resolve()):
        raise UsageError(
            f"{files[0]} cannot be imported as {top!r}: that name is taken by "
            f"{loaded or 'a module built into Python'}. Rename yours."
        )


def _import(name: str, spec: str) -> ModuleType:
    set_up_app()
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        report = traceback.TracebackException.from_exception(error)
        _keep_user_frames(report)
        if isinstance(error, ModuleNotFoundError) and not report.stack:
            raise UsageError(
                f"There is no module {spec!r} in {Path.cwd()} or installed. Name the module that "
                "has your workflows, such as shop.orders, from the folder that holds it."
            ) from None
        summary = f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")
        raise AppImportError(
            f"{spec} could not be imported: {summary}", "".join(report.format())
        ) from error


def _keep_user_frames(report: traceback.TracebackException) -> None:
    report.stack[:] = [
        frame for frame in report.stack if not frame.filename.startswith(_INTERNAL_FRAMES)
    ]
    for linked in (report.__cause__, report.__context__, *(report.exceptions or ())):
        if linked is not None:
            _keep_user_frames(linked)
