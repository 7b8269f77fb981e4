"""The tables that repeat what the code says."""

import ast
import inspect
import re
import sys

import msgspec

from driftway.api import limits as api_limits
from driftway.api.problems import ERRORS
from driftway.api.routes import ROUTES
from driftway.cli.arguments import FILE_BYTES
from driftway.model import limits
from driftway.model.config import settings
from driftway.model.events import SCHEDULING
from driftway.model.exports import FORMAT
from driftway.model.status import STATUSES
from driftway.store import schema
from driftway.worker import Worker
from driftway.workflow import Retry
from driftway.workflow.activities import Options
from tests.docs.manual import table

REFERENCE = "docs/reference.md"
UNITS = {"KiB": 1024, "MiB": limits.MIB, "minutes": 60, "years": 366 * 86400}


def amount(text):
    number, _, unit = text.partition(" ")
    return int(number.replace(",", "")) * UNITS.get(unit, 1)


def test_the_limits_are_the_constants():
    constants = {name: value for name, value in vars(limits).items() if name.isupper()}
    del constants["MIB"]
    stated = {name: amount(value) for _, value, _, name in table(REFERENCE, "Limit")}
    assert stated == constants


def test_the_other_bounds_are_those_in_the_code():
    stated = dict(table(REFERENCE, "Bound"))
    assert amount(stated["A JSON file given to dw"]) == FILE_BYTES
    assert amount(stated["An integer in a payload"]) == sys.int_info.default_max_str_digits


def test_every_status_is_explained():
    assert tuple(row[0] for row in table(REFERENCE, "Status")) == STATUSES


def test_every_variable_is_explained():
    read = set(re.findall(r"DW_\w+", inspect.getsource(settings)))
    assert read - {row[0] for row in table(REFERENCE, "Variable")} == set()


def test_every_option_of_a_worker_has_its_default():
    stated = {row[0]: ast.literal_eval(row[1]) for row in table("docs/workers.md", "Keyword")}
    stated |= {row[1]: None for row in table(REFERENCE, "Variable") if row[1]}
    assert stated == Worker.__init__.__kwdefaults__


def test_every_option_of_an_activity_is_explained_and_retries_have_their_defaults():
    assert {row[0] for row in table("docs/activities.md", "Option")} == set(Options.__annotations__)
    stated = {row[0]: ast.literal_eval(row[1]) for row in table("docs/activities.md", "Field")}
    assert stated == msgspec.structs.asdict(Retry())


def test_the_changelog_has_the_versions_of_the_stored_formats():
    stated = {row[0]: row[1] for row in table("CHANGELOG.md", "Format")}
    assert stated["Schema"] == str(schema.VERSION)
    assert stated["Export format"] == str(FORMAT)
    assert stated["Scheduling"] == str(SCHEDULING)


def test_the_http_apis_routes_errors_and_limits_are_those_in_the_code():
    page = "docs/http-api.md"
    assert [row[0] for row in table(page, "Route")] == [f"{r.method} {r.path}" for r in ROUTES]
    errors = {(int(n), name) for n, names in table(page, "Status") for name in names.split(", ")}
    assert set(ERRORS.values()) - errors == set()
    constants = {name: getattr(api_limits, name) for name in api_limits.__annotations__}
    assert {name: amount(value) for _, value, name in table(page, "Limit")} == constants
