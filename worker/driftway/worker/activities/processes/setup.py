"""Describe the worker's app and settings for an activity process, and rebuild them there."""

import importlib
import inspect
import logging
import sys
from collections.abc import Iterator
from typing import Any

from driftway.definition import App
from driftway.definition.live_objects import activity_methods, attributes, is_a
from driftway.definition.sources import Namespace
from driftway.model.config.settings import Settings, load_settings
from driftway.model.errors import DefinitionError
from driftway.worker.activities.processes.protocol import Plugin, Setup
from driftway.worker.activities.processes.references import (
    MAIN,
    Reference,
    find,
    module_reference,
    resolve,
)
from driftway.workflow import Activity, Lifespan

_TEXT_SETTINGS = ("database_url", "redis_url", "namespace", "blob_url")


def describe(app: App, settings: Settings) -> Setup | None:
    """Return None if no activity needs a process. Raise if a process could not import one."""
    activities = {
        activity.name: _find_activity(activity, app)
        for activity in app.activities.values()
        if activity.executor == "process"
    }
    if not activities:
        return None
    lifespan = None if app.lifespan is None else _find_lifespan(app.lifespan)
    # The app's other modules may register converters. A script is run again only if it must be.
    needs_main = any(each and each.module == MAIN for each in (lifespan, *activities.values()))
    loaded = [attributes(module) for module in list(sys.modules.values())]
    homes, anywhere = (
        [module for module in modules if needs_main or module.get("__name__") != MAIN]
        for modules in (app.homes, [*app.homes, *loaded])
    )
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return Setup(
        path=list(map(str, sys.path)),
        argv=sys.argv,
        modules=list(dict.fromkeys(filter(None, map(module_reference, homes)))),
        activities=activities,
        lifespan=lifespan,
        settings={name: getattr(settings, name) for name in _TEXT_SETTINGS}
        | {"compatibility": settings.compatibility or ""},
        plugins={
            name: [Plugin(_kind(plugin), _find_object(plugin, anywhere)) for plugin in plugins]
            for name, plugins in _plugins(settings).items()
        },
        log_levels={
            name: logger.level
            for name, logger in loggers.items()
            if isinstance(logger, logging.Logger) and (logger.level or not name)
        },
        django_databases=_django_databases(),
    )


def rebuild_app(setup: Setup) -> App:
    sys.path[:], sys.argv[:] = setup.path, setup.argv
    if setup.django_databases is not None:
        databases = importlib.import_module("django.conf").settings.DATABASES
        for alias, name in setup.django_databases.items():
            databases[alias]["NAME"] = name
        importlib.import_module("django").setup()
    for module in setup.modules:
        resolve(module)
    activities = {name: resolve(reference) for name, reference in setup.activities.items()}
    lifespan = None if setup.lifespan is None else resolve(setup.lifespan)
    return App({}, activities, lifespan=lifespan)


def rebuild_settings(setup: Setup) -> tuple[Settings, list[str]]:
    """Return the worker's settings, and the names of the plugins that could not be imported."""
    text: dict[str, Any] = setup.settings
    missing: list[str] = []

    def load(name: str) -> Iterator[object]:
        for plugin in setup.plugins[name]:
            if plugin.reference is not None:
                yield resolve(plugin.reference)
                continue
            from_variables = _plugins(load_settings(**text))[name]
            if same := [each for each in from_variables if _kind(each) == plugin.kind]:
                yield same[0]
            else:
                missing.append(plugin.kind)

    plugins: dict[str, Any] = {
        name: list(load(name)) if name == "interceptors" else next(load(name), "")
        for name in setup.plugins
    }
    return load_settings(**text, **plugins), missing


def _plugins(settings: Settings) -> dict[str, list[object]]:
    keywords = settings.keywords()
    single = ("payload_codec", "database_password_callback")
    found = {name: [] if keywords[name] == "" else [keywords[name]] for name in single}
    return found | {"interceptors": list(keywords["interceptors"])}


def _kind(plugin: object) -> str:
    return getattr(plugin, "__qualname__", type(plugin).__qualname__)


def _find_object(wanted: object, modules: list[Namespace]) -> Reference | None:
    return find(modules, lambda value: [()] if value is wanted else [])


def _find_activity(activity: Activity[..., Any], app: App) -> Reference:
    def paths_in(value: object) -> list[tuple[str, ...]]:
        if is_a(value, Activity):
            return [()] if value.fn == activity.fn else []
        return [(name,) for name, each in activity_methods(value).items() if each.fn == activity.fn]

    own = getattr(inspect.unwrap(activity.fn), "__globals__", {})
    if (reference := find([own, *app.homes], paths_in)) is None:
        raise DefinitionError(
            f'The activity {activity.name} has executor="process", so a new process must be able '
            "to import it. Define it at the top level of a .py file. For a method, create the "
            "instance there too, or yield it from the app's @lifespan."
        )
    return reference


def _generator_of(lifespan: Any) -> object:
    """The test kit wraps a lifespan in another."""
    return inspect.unwrap(lifespan)


def _find_lifespan(lifespan: Lifespan[Any]) -> Reference:
    generator = _generator_of(lifespan)

    def paths_in(value: Any) -> list[tuple[str, ...]]:
        return [()] if type(value) is Lifespan and _generator_of(value) is generator else []

    if (reference := find([getattr(generator, "__globals__", {})], paths_in)) is None:
        raise DefinitionError(
            f"The lifespan {lifespan.name} also runs in each activity process, which must be able "
            "to import it. Define it at the top level of a .py file."
        )
    return reference


def _django_databases() -> dict[str, str] | None:
    if "django.apps" not in sys.modules or not sys.modules["django.apps"].apps.ready:
        return None
    databases = sys.modules["django.conf"].settings.DATABASES
    return {alias: str(each["NAME"]) for alias, each in databases.items() if each.get("NAME")}
