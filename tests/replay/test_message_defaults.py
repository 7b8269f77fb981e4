"""Ids that a message's types generate as it is decoded are the same on replay."""

import uuid
from dataclasses import dataclass, field

from driftway.workflow import Workflow, query, update, wait_condition
from tests.replay.driver import Run, decoded


@dataclass
class Item:
    text: str
    id: uuid.UUID = field(default_factory=uuid.uuid4)


class Items(Workflow):
    async def handle(self):
        self.texts = {}
        await wait_condition(lambda: False)

    @update
    def add(self, item: Item) -> str:
        self.texts[str(item.id)] = item.text
        return str(item.id)

    @add.validator
    def check(self, item: Item):
        if not item.text:
            raise ValueError("Empty")

    @query
    def all(self):
        return self.texts


def test_ids_survive_a_replay_whatever_was_validated_refused_or_rejected():
    run, told = Run(Items).start(), {}
    for text in "abc":
        run.update("add", {"text": ""})
        run.update("add", {"text": 5})
        told[decoded(run.update("add", {"text": text})[0].result)] = text
    run.evict()
    assert len(told) == 3
    assert run.query("all") == told
