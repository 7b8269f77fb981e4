"""Dataclasses that are written for pydantic, in the ways that libraries write them."""

from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass
from typing import Annotated, Any, Literal

import pydantic
import pytest
from typing_extensions import TypeAliasType

from driftway.model.errors import PayloadError
from driftway.model.payloads.serializer import Serializer
from driftway.model.payloads.shape_reader import ShapeReader


@pydantic.dataclasses.dataclass
class File:
    data: bytes
    media_type: str
    kind: Literal["file"] = "file"


@pydantic.dataclasses.dataclass
class Image(File):
    pass


def narrow(file):
    return Image(file.data, file.media_type) if file.media_type == "image" else file


AnyFile = Annotated[File, pydantic.AfterValidator(narrow)]
Content = TypeAliasType(
    "Content", str | AnyFile | Mapping[str, "Content"] | Sequence["Content"] | Any
)


@dataclass
class Text:
    text: str
    shout: InitVar[bool] = False
    kind: Literal["text"] = "text"

    def __post_init__(self, shout):
        self.text = self.text.upper() if shout else self.text


@dataclass
class Attachment:
    file: AnyFile
    kind: Literal["attachment"] = "attachment"


@dataclass
class ToolResult:
    content: Content
    kind: Literal["tool"] = "tool"


Part = Annotated[Text | Attachment | ToolResult, pydantic.Discriminator("kind")]
PARTS = Serializer(list[Part], "It")


def test_they_come_back_with_their_classes():
    parts = [
        Text("hi", shout=True),
        Attachment(Image(b"\xff", "image")),
        Attachment(File(b"\xff", "pdf")),
        ToolResult({"found": [1, None, "a", File(b"\xff", "pdf")]}),
    ]
    assert PARTS.decode(PARTS.encode(parts)) == parts


def test_a_validator_may_narrow_a_value_to_its_subclass():
    stored = PARTS.encode([Attachment(File(b"x", "image"))])
    assert PARTS.decode(stored) == [Attachment(Image(b"x", "image"))]


def test_an_error_names_only_the_member_that_the_discriminator_picks():
    with pytest.raises(PayloadError, match=r"none of Text \([^()]*\) - at"):
        PARTS.decode(b'[{"kind":"text","text":1}]')


def test_an_alias_that_quotes_itself_has_a_recursive_contract():
    reader = ShapeReader()
    assert repr(reader.shape(Content)) in repr(reader.types["Content"])
