"""Which values in a workflow's class body each run gets a copy of."""

import pytest

from tests.definition.samples import workflow

BEFORE = """
from dataclasses import dataclass
from collections import defaultdict
@dataclass(eq=False)
class Role: name: str
@dataclass(frozen=True)
class Plan: name: str
ADMIN, FREE = Role("admin"), Plan("free")
@activity
async def send(row): ...
"""
ATTRIBUTES = """
    plan, roles, groups = FREE, [ADMIN], defaultdict(list)
    table = {"a": {"rate": 1, "tags": []}, "b": {"rate": 2, "tags": []}}
"""
READS = "self.plan is FREE; ADMIN in self.roles; len(self.table); len(self.groups)\n"


def copies(projects, use):
    definition = projects.define(workflow(READS + use, BEFORE) + ATTRIBUTES)
    mutable = definition.mutable_attributes
    return definition.cls, mutable.copy_for_run(definition.cls) if mutable else {}


@pytest.mark.parametrize(
    "use",
    [
        "return self.plan",
        "return self.table[self.key]['rate']",
        "return [role.name for role in self.roles]",
        "row = self.table.get(self.key)\nif row: return row['rate']",
        "for key, row in self.table.items(): await send(row['tags'])",
    ],
)
def test_what_is_only_read_is_not_copied(projects, use):
    assert copies(projects, use)[1] == {}


@pytest.mark.parametrize(
    "use",
    [
        "self.table['a']['tags'].append(1)",
        "self.table[self.key]['tags'] += [1]",
        "tags = self.table['a']['tags']; tags += [1]",
        "for row in self.table.values(): row['tags'].clear()",
        "for row in list(self.table.values()): row['tags'].clear()",
        "row = self.table\nwhile row: row = row[self.key]; row.pop()",
        "self.helper(self.table['a'])",
        "self.kept = self.table.copy()",
    ],
)
def test_what_may_be_changed_is_copied(projects, use):
    cls, own = copies(projects, use)
    own["table"]["a"]["tags"].append(1)
    assert cls.table["a"]["tags"] == []


def test_a_list_that_grows_is_copied_and_its_members_keep_their_identity(projects):
    cls, own = copies(projects, "self.roles.append(1); self.groups['a']")
    assert own["roles"] == cls.roles and own["roles"] is not cls.roles
    assert own["groups"] is not cls.groups
