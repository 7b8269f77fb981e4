"""References that must remember their type argument, in order to decode what they point to."""

from typing import Any, Self, get_args

from msgspec import Struct, structs


class TypedReference(Struct, frozen=True, dict=True):
    """The base of `Blob`. Decoding one as `Blob[T]` sets its `annotation`, which is not stored.

    It is no dataclass, because pydantic ignores the hook below on a generic one.
    """

    id: str
    size: int
    """The bytes of the value's JSON, before compression."""

    @property
    def annotation(self) -> Any:
        """The type that the value is read as."""
        return vars(self).get("read_as", Any)

    def typed(self, annotation: Any) -> Self:
        """Return an equal reference whose value is read as this type."""
        typed = structs.replace(self)
        vars(typed)["read_as"] = annotation
        return typed

    def typed_as(self, generic: Any) -> Self:
        return self.typed(*get_args(generic) or (Any,))

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema as schemas

        stored = schemas.typed_dict_schema(
            {
                "id": schemas.typed_dict_field(schemas.str_schema()),
                "size": schemas.typed_dict_field(schemas.int_schema()),
            }
        )
        given = schemas.union_schema([schemas.is_instance_schema(cls), stored])
        return schemas.no_info_after_validator_function(
            lambda found: (found if isinstance(found, cls) else cls(**found)).typed_as(source),
            schemas.json_or_python_schema(stored, given),
            serialization=schemas.plain_serializer_function_ser_schema(
                lambda reference: {"id": reference.id, "size": reference.size}, return_schema=stored
            ),
        )
