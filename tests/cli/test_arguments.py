import io
import json
import sys

import pytest

from driftway.cli.arguments import read_all
from driftway.model.limits import MIB

CLEAN = '{"title":"Café  au lait","price":1.10,"big":1E+2}'.encode()
SAVED = '\ufeff{\r\n\t"title": "Café  au lait",\r\n\t"price": 1.10, "big": 1E+2\r\n}\r\n\r\n'


def test_json_as_people_save_it_equals_clean_json(tmp_path, monkeypatch):
    path = tmp_path / "my order.json"
    path.write_bytes(SAVED.encode())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(SAVED.encode())))
    assert [bytes(value) for value in read_all([SAVED, f"@{path}", "-"])] == [CLEAN] * 3


def test_indentation_does_not_count_towards_the_limit(tmp_path, small_payloads):
    path, value = tmp_path / "long.json", [0] * 300_000
    assert path.write_text(json.dumps(value, indent=8)) > small_payloads
    assert json.loads(bytes(*read_all([f"@{path}"]))) == value


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("world", "'\"text\"'"),
        ('{"a": 1,\n "b": }', "line 2, column 7"),
        ("", "is empty"),
        ("NaN", "has NaN"),
        ("-Infinity", "has -Infinity"),
        ('{"a": [1e999]}', "has 1e999"),
        ('{"a": 1, "a": 2}', "the key 'a' twice"),
        (r'"\ud800"', "not valid Unicode"),
        ('"caf\udce9"', "not valid Unicode"),
        pytest.param("9" * 5000, "too many digits", id="long"),
        pytest.param("[" * 200_000 + "]" * 200_000, "nested too deeply", id="deep"),
        ("@missing.json", "(missing.json) cannot be read: No such file"),
        ("@.", "Is a directory"),
    ],
)
def test_bad_json_is_refused_before_any_server_is_needed(bare_dw, word, cause):
    line = bare_dw("workflow:start", "Echo", "1", word).refused(2)
    assert line.startswith("Error: Argument 2 ") and cause in line


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: '"é"'.encode("utf-16"), "Save it as UTF-8"),
        (lambda: b"{}\n{}\n", "line 2, column 1. Save one JSON value"),
        (lambda: b'"%b"' % (b"x" * 2 * MIB), "over the limit of 256 MiB"),
        (lambda: b" " * (4 * MIB + 1), "is over 4 MiB"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(
    bare_dw, tmp_path, content, cause, small_payloads, monkeypatch
):
    monkeypatch.setattr("driftway.cli.arguments.FILE_BYTES", 2 * small_payloads)
    (tmp_path / "order.json").write_bytes(content())
    line = bare_dw("workflow:signal", "id", "add", "@order.json").refused(2)
    assert "(order.json)" in line and cause in line


def test_standard_input_is_one_argument(bare_dw):
    assert "Standard input" in bare_dw("workflow:start", "Echo", "-", "-").refused(2)


def test_kwargs_must_be_an_object(bare_dw):
    assert "JSON object" in bare_dw("workflow:start", "Echo", "--kwargs", "[1]").refused(2)
