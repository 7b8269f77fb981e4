"""Apps with an agent, in processes of their own."""

import pytest

from tests.space import until

pytestmark = pytest.mark.long

APP = """
from dataclasses import dataclass

from pydantic_ai import Agent

from driftway.extras.pydantic_ai import Durability
from driftway.workflow import Workflow, activity


@dataclass
class Verdict:
    score: int


judge = Agent("test", name="judge", output_type=Verdict, capabilities=[Durability()])


@activity
async def save(score: int) -> None:
    print(score)


class Grade(Workflow):
    async def handle(self, essay: str) -> None:
        verdict = await judge.run(essay)
        await save(verdict.output.score)
"""


def test_a_lock_file_covers_the_code_after_an_agent_and_allows_a_new_prompt(space):
    locked = space.dw("lock", space.write("grades", APP))
    assert locked.returncode == 0 and "block" not in locked.stdout, locked.stdout + locked.stderr
    same = space.dw("check", "grades", "--lock", "--strict")
    assert same.returncode == 0, same.stdout

    edited = APP.replace('name="judge"', 'name="judge", instructions="Be kind"')
    reworded = space.dw("check", space.write("grades", edited), "--lock")
    assert reworded.returncode == 0, reworded.stdout

    edited = APP.replace("await save(verdict.output.score)", "await judge.run(str(verdict.output))")
    diverged = space.dw("check", space.write("grades", edited), "--lock")
    assert diverged.returncode == 1 and "history has save" in diverged.stdout, diverged.stdout


async def test_an_agent_that_is_not_durable_blocks_with_the_cure(space, client):
    source = APP.replace("from driftway.extras.pydantic_ai import Durability", "")
    await space.spawn(space.write("grades", source.replace("Durability()", "")))
    run = await client.start("Grade", "An essay")

    async def block():
        return (await run.describe()).block

    assert "give it capabilities=[Durability()]" in (await until(block)).message
