"""pydantic models as payloads. pydantic is never imported: whoever has a model has loaded it."""

import functools
import sys
from typing import Any


@functools.lru_cache(maxsize=4096)
def is_model(cls: Any) -> bool:
    main = sys.modules.get("pydantic.main")
    return isinstance(cls, type) and issubclass(cls, getattr(main, "BaseModel", ()))


def model_state(model: Any) -> dict[str, Any]:
    """All that a model holds: its fields, its extra fields and its private attributes."""
    held = vars(model)
    state = {name: held[name] for name in type(model).__pydantic_fields__ if name in held}
    state.update(model.__pydantic_extra__ or ())
    state.update(model.__pydantic_private__ or ())
    return state


def dump_model(model: Any) -> bytes:
    # By field name, as the alias for writing need not be the alias for reading.
    text: str = model.model_dump_json(by_alias=False, round_trip=True, warnings=False)
    return text.encode()


def load_model(cls: Any, data: bytes) -> Any:
    try:
        return cls.model_validate_json(data, by_alias=True, by_name=True)
    except sys.modules["pydantic_core"].ValidationError as error:
        # pydantic's own text has many lines, and quotes the input.
        first = error.errors()[0]
        place = ".".join(map(str, (cls.__name__, *first["loc"])))
        raise ValueError(f"{place}: {first['msg']}") from None
