"""Converting one value to and from JSON, guided by its annotation.

Every value is read back before it is stored, and is refused if it would come back changed.
"""

import functools
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from driftway.model.errors import DefinitionError, PayloadError
from driftway.model.limits import INLINE_BYTES, MIB, PAYLOAD_BYTES, PAYLOAD_DEPTH
from driftway.model.payloads.annotations import Contents, UnstorableError
from driftway.model.payloads.clock_checks import POST_INIT
from driftway.model.payloads.clock_exemptions import (
    accepted_keys,
    checked_records,
    checks_on,
    record_key,
    remember_decoded,
)
from driftway.model.payloads.decoders import Decode, decoder_for
from driftway.model.payloads.notes import (
    NO_NOTES,
    Notes,
    as_base64,
    attach,
    detach,
    restore,
    starts_with_notes,
    take_notes,
    without_notes,
)
from driftway.model.payloads.pydantic_models import VALIDATED, clock_checks_of, is_model
from driftway.model.payloads.pydantic_schemas import SENDING
from driftway.model.payloads.shape_reader import ShapeReader
from driftway.model.payloads.upcasting import Upcaster
from driftway.model.payloads.upcasts import UPCASTS
from driftway.model.payloads.values import (
    HAS_MODEL,
    HAS_OWN_EQUALITY,
    NEEDS_NOTES,
    NOT_CANONICAL,
    TOO_BIG,
    RefusalError,
    UnknownTypeError,
    canonical,
    difference,
    is_json_value,
    outermost_models,
    path_to,
    survey,
    to_json,
)

UNRESOLVED = "Define or import the type at module level, outside `if TYPE_CHECKING`."

_parse = msgspec.json.Decoder().decode


def one_line(error: BaseException) -> str:
    """Return an error's message as one short printable line, for quoting in another message."""
    text = " ".join(str(error)[:600].split()).rstrip(".") or type(error).__name__
    return text if text.isprintable() else repr(text)[1:-1]


def brief(data: Raw, most: int) -> str:
    """Return at most the first `most` bytes of a payload's plain JSON, for display."""
    data = without_notes(data)
    text = str(memoryview(data)[:most], "utf-8", "ignore")
    return text if len(data) <= most else f"{text}..."


def check_size(data: bytes, what: str) -> bytes:
    if len(data) > PAYLOAD_BYTES:
        raise PayloadError(f"{what}: {len(data):,} bytes of JSON is {TOO_BIG}")
    return data


def encode_inline(value: object, what: str) -> bytes:
    """Like `encode_untyped`, for a value that is never stored as a blob."""
    if len(data := encode_untyped(value, what)) > INLINE_BYTES:
        raise PayloadError(
            f"{what}: {len(data):,} bytes of JSON is over the limit of {INLINE_BYTES // MIB} MiB. "
            "Put the data in a Blob, and give that instead."
        )
    return data


def _to_json(value: object, what: str, *, untyped: bool) -> tuple[bytes, int]:
    """Return the value's JSON, and the flags that `survey` found."""
    try:
        kind = type(value)
        if kind is int or value is None or (type(value) is str and len(value) < PAYLOAD_BYTES):
            flags = 0
        else:
            flags = survey(value, untyped=untyped)
        data = to_json(canonical(value) if flags & NOT_CANONICAL else value)
    except RefusalError as refusal:
        raise PayloadError(f"{what} {refusal}") from None
    except UnknownTypeError as error:
        part = error.args[0]
        if is_json_value(part):
            raise PayloadError(
                f"{what} has {type(part).__name__} as the key of a dict, which JSON cannot hold. "
                "Use str, int, UUID, date or enum keys, or a list of pairs."
            ) from None
        raise PayloadError(
            f"{what} has {type(part).__name__} at {path_to(part, value)}, which cannot be "
            "encoded. Convert it to JSON values or a dataclass, or call register_converter for it."
        ) from None
    except UnicodeEncodeError as error:
        raise PayloadError(
            f"{what} has the lone surrogate {error.object[error.start]!r} at "
            f"{path_to(error.object, value)}, which is not text. Pass bytes, or replace it."
        ) from None
    except Exception as error:  # A user's serializer may raise anything.
        if "integer string conversion" in str(error):
            raise PayloadError(f"{what} has an integer of too many digits. Pass hex().") from None
        raise PayloadError(
            f"{what} cannot be encoded: {one_line(error)}. Convert that part to a string."
        ) from None
    if len(data) > PAYLOAD_BYTES:
        check_size(data, what)
    return data, flags


def _notes_for(value: object, data: bytes, flags: int) -> Notes:
    return take_notes(value, _parse(data)) if flags & NEEDS_NOTES else NO_NOTES


@functools.lru_cache(maxsize=4096)
def _class_serializer(cls: Any, what: str) -> "Serializer":
    try:
        return Serializer(cls, what)
    except DefinitionError as error:
        raise PayloadError(str(error)) from None


def _records_pass_checks(value: object, what: str) -> bool:
    """Return whether each record with clock checks was accepted before, or passes them now."""
    accepted = accepted_keys()
    try:
        for record in checked_records(value):
            if record_key(record) not in accepted:
                # The records inside it are judged separately, later in this loop.
                inner = list(checked_records(record))[1:]
                muted = frozenset[str]().union(*map(checks_on, inner))
                if not is_model(record.__class__):
                    muted -= {POST_INIT}
                _class_serializer(record.__class__, what).validate(record, tuple(sorted(muted)))
    except PayloadError:
        return False
    return True


def _is_shallow_json(data: bytes) -> bool:
    """Quickly test that JSON text needs no survey. False does not prove that it is refused."""
    if len(data) > PAYLOAD_BYTES or data.count(b"[") + data.count(b"{") >= PAYLOAD_DEPTH:
        return False
    try:
        _parse(data)
    except (msgspec.DecodeError, ValueError):
        return False
    return True


def encode_untyped(value: object, what: str) -> bytes:
    """Encode a value for a receiver whose annotation the sender does not know."""
    if type(value) is Raw and _is_shallow_json(data := bytes(value)):
        return check_size(attach(NO_NOTES, data), what)
    data, flags = _to_json(value, what, untyped=True)
    try:
        if type(value) is not str and type(value) is not bytes:  # They may be very large.
            _parse(data)
    except msgspec.DecodeError as error:
        raise PayloadError(
            f"{what} could not be read back: {one_line(error)}. Convert that part to a string."
        ) from None
    notes = _notes_for(value, data, flags)
    if notes.validated and not _records_pass_checks(value, what):
        notes.validated = ()  # The receiver validates it in full.
    if flags & HAS_MODEL:
        # With no annotation to read it back by, a model is read back by its own class.
        for model in outermost_models(value):
            cls = model.__class__
            alone = _class_serializer(cls, what).encode(model, root=cls.__name__)
            if clock_checks_of(cls) and not detach(alone)[0].validated:
                notes.validated = ()
    return check_size(attach(notes, data), what)


def encodes_as(args: Sequence[object], stored: Raw) -> bool:
    """Quickly test whether the arguments have this JSON. False does not prove that they differ."""
    try:
        data = Raw(to_json(args))
        if data == stored or data == (plain := without_notes(stored)):
            return True
        # Older releases stored sets sorted.
        return any(Raw(to_json(canonical(args, sort_sets=sort))) == plain for sort in (False, True))
    except Exception:  # A user's serializer may raise anything.
        return False


def decode_shown(data: Raw) -> Any:
    """Decode a result or a call's arguments as plain JSON values, for display or comparison."""
    return UNTYPED.decode(without_notes(data))


def encode_untyped_args(args: Sequence[object], what: str) -> Raw:
    parts = [encode_untyped(value, f"Argument {n} of {what}") for n, value in enumerate(args, 1)]
    return join_args(parts, what)


def join_args(parts: Sequence[bytes], what: str) -> Raw:
    data = b"[%b]" % b",".join(parts)
    if len(data) > PAYLOAD_BYTES:
        check_size(data, f"The arguments of {what}")
    return Raw(data)


class Serializer:
    """Encodes and decodes the values of one annotation.

    `what` names the value at the start of each error, as in "Argument 'order' of ship".
    """

    __slots__ = (
        "_decode",
        "_decode_validated",
        "_has_clock_checks",
        "_has_sets",
        "_upcast",
        "_upcast_classes",
        "annotation",
        "what",
    )

    def __init__(self, annotation: Any, what: str) -> None:
        self.what = what
        self.annotation = annotation
        self._decode_validated: Decode | None = None
        self._upcast_classes = 0
        try:
            self._decode, contents = decoder_for(annotation)
        except UnstorableError as error:
            raise DefinitionError(f"{what} has a type that cannot be stored: {error}.") from None
        except NameError as error:
            raise DefinitionError(
                f"{what} has a type that cannot be resolved: {one_line(error)}. {UNRESOLVED}"
            ) from None
        except Exception as error:  # An annotation that is a string is code, and is run.
            raise DefinitionError(
                f"{what} has a type that cannot be stored: {one_line(error)}. Change the type."
            ) from None
        self._has_sets = Contents.SETS in contents
        self._has_clock_checks = Contents.CLOCK_CHECKS in contents

    def encode(self, value: object, root: str = "$") -> bytes:
        """Return the value's JSON, after checking that it decodes to an equal value.

        `root` starts the path to the faulty part in an error.
        """
        data, flags = _to_json(value, self.what, untyped=False)
        if not flags and not data.startswith(b'{"$'):
            return self._verify_round_trip(value, data, flags, root)
        notes = _notes_for(value, data, flags)
        if notes.validated:
            try:
                self._validate_json(data, notes, muted=())
            except PayloadError:
                if not _records_pass_checks(value, self.what):
                    raise
            try:
                return self._verify_round_trip(value, attach(notes, data), flags, root)
            except PayloadError:
                # Reading it needs its validators, to undo a serializer or pick a union member.
                notes.validated = ()
        return self._verify_round_trip(value, attach(notes, data), flags, root)

    def validate(self, value: object, muted: tuple[str, ...]) -> None:
        """Raise `PayloadError` unless the value passes its validators now, except the `muted`."""
        data, flags = _to_json(value, self.what, untyped=False)
        self._validate_json(data, _notes_for(value, data, flags), muted)

    def _validate_json(self, data: bytes, notes: Notes, muted: tuple[str, ...]) -> None:
        token = SENDING.set(True)
        try:
            self.decode(attach(replace(notes, validated=muted), data), remember=False)
        finally:
            SENDING.reset(token)

    def _verify_round_trip(self, value: object, data: bytes, flags: int, root: str) -> bytes:
        if flags:
            check_size(data, self.what)
        decoded = self.decode(data, remember=False)
        try:
            if not flags & HAS_OWN_EQUALITY and decoded == value:
                return data
        except ArithmeticError:  # A signalling Decimal refuses to be compared.
            pass
        if found := difference(value, decoded):
            raise PayloadError(f"{self.what} at {root}{found[0]} {found[1]}")
        return data

    def _decode_with_notes(self, payload: bytes | Raw) -> Any:
        notes, data = detach(payload)
        stored = _parse(data)
        decode = self._decode
        if POST_INIT in notes.validated:
            if self._decode_validated is None:
                self._decode_validated = decoder_for(self.annotation, validated=True)[0]
            decode = self._decode_validated
        token = VALIDATED.set(notes.validated)
        try:
            value = decode(data)
        except ValueError:  # Perhaps a model wrote bytes as UTF-8, and the reader wants base64.
            stored = as_base64(stored, notes)
            if not notes.parts or (again := to_json(stored)) == data:
                raise
            value = decode(again)
        finally:
            VALIDATED.reset(token)
        return restore(value, stored, notes, has_sets=self._has_sets)

    def _upcasted(self, data: bytes | Raw) -> bytes | Raw:
        # An upcast may be declared after this serializer was first used.
        if self._upcast_classes != len(UPCASTS):
            reader = ShapeReader(defaults=False)
            shape = reader.shape(self.annotation)
            self._upcast = functools.partial(Upcaster(reader).payload, shape)
            self._upcast_classes = len(UPCASTS)
        return self._upcast(data)

    def decode(self, data: bytes | Raw, *, remember: bool = True) -> Any:
        """Return the stored value. With `remember`, its records count as accepted from now on."""
        try:
            if UPCASTS:
                data = self._upcasted(data)
            if self._has_sets or starts_with_notes(data):
                value = self._decode_with_notes(data)
            else:
                value = self._decode(data)
            if self._has_clock_checks and remember:
                remember_decoded(value)
            return value
        except RefusalError as refusal:
            raise PayloadError(f"{self.what} {refusal}") from None
        except Exception as error:  # A user's __post_init__ or validator may raise anything.
            raise PayloadError(
                f"{self.what} does not fit its annotation: {one_line(error)}. "
                "Change the value or the annotation."
            ) from None


UNTYPED = Serializer(Any, "The value")
