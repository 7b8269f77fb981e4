"""Importing the payload codec, interceptors and password callback that the settings name."""

import asyncio
import inspect
import os
import pkgutil
import sys
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from driftway.model.envelopes import NO_CODEC, PayloadCodec, PayloadEnvelope
from driftway.model.errors import UsageError
from driftway.model.interceptors import Interceptor, InterceptorChain
from driftway.model.names import trim
from driftway.model.payloads.serializer import one_line

CodecSetting = PayloadCodec | str | None
InterceptorsSetting = Iterable[Interceptor | str] | Interceptor | str | None
PasswordSetting = Callable[[], str | Awaitable[str]] | str | None


_set_up: set[str] = set()


def set_up_app() -> None:
    """Call the function that `DW_APP_SETUP` names, once. Do so before importing the user's code."""
    name = trim(os.environ.get("DW_APP_SETUP", ""))
    if name and name not in _set_up:
        _set_up.add(name)
        _load_object(name, "The app's set-up function (DW_APP_SETUP)")


def _load_object(given: object, what: str, call: bool = True) -> object:
    """Resolve a `module:name` string, and call a class or a function to get the object."""
    found = given
    try:
        if isinstance(given, str):
            module, colon, name = map(trim, given.partition(":"))
            if not (module and colon and name):
                raise ValueError("it must be written as module:name")
            if (here := str(Path.cwd())) not in sys.path:
                sys.path.append(here)  # Last, so that it shadows nothing.
            set_up_app()
            found = pkgutil.resolve_name(f"{module}:{name}")
        is_factory = inspect.isclass(found) or inspect.isroutine(found)
        return found() if call and is_factory else found  # type: ignore[operator]
    except UsageError:
        raise
    except Exception as error:
        # The setting is not quoted, in case someone put an encryption key there by mistake.
        raise UsageError(
            f"{what} cannot be loaded: {type(error).__name__}: {one_line(error)}. "
            "Name an object in a module that is installed, or is in the current folder."
        ) from error


async def fetch_password(given: PasswordSetting) -> str | None:
    """Call the password callback, if there is one. It is imported only when it is first needed."""
    if given is None:
        return None
    what = "The password callback (DW_DATABASE_PASSWORD_CALLBACK)"
    if not callable(callback := _load_object(given, what, call=False)):
        raise UsageError(f"{what} is {type(callback).__name__}. Give a function.")
    password = await asyncio.to_thread(callback)  # Cloud SDKs block while they fetch a token.
    if inspect.isawaitable(password):
        password = await password
    if not isinstance(password, str):
        raise UsageError(f"{what} returned {type(password).__name__}. Return a str.")
    return password.rstrip("\r\n")  # As read from a file.


def load_envelope(given: CodecSetting) -> PayloadEnvelope:
    if given is None or given == "":
        return NO_CODEC
    what = "The payload codec (DW_PAYLOAD_CODEC)"
    codec = _load_object(given, what)
    if not isinstance(codec, PayloadCodec) or isinstance(codec, str | bytes):
        raise UsageError(
            f"{what} is {type(codec).__name__}. Give an object with encode(bytes) and "
            "decode(bytes)."
        )
    return PayloadEnvelope(codec)


def load_interceptors(given: InterceptorsSetting) -> InterceptorChain | None:
    if isinstance(given, str):
        given = filter(None, map(trim, given.split(",")))
    what, members = "An interceptor (DW_INTERCEPTORS)", []
    for each in given if isinstance(given, Iterable) else filter(None, [given]):
        if not isinstance(member := _load_object(each, what), Interceptor):
            raise UsageError(f"{what} is {type(member).__name__}. Subclass Interceptor.")
        members.append(member)
    return InterceptorChain(members) if members else None
