"""A signature that another system completes with a token, and a recorded side effect."""

import enum
from dataclasses import dataclass

from benchmarks.edits.world import await_completion, effect
from driftway.workflow import Workflow, activity, side_effect, sleep


class Answer(enum.StrEnum):
    SIGNED = "signed"
    DECLINED = "declined"


@dataclass
class Signature:
    answer: Answer
    signer: str = "unknown"
    copies: int = 1


@activity
async def draft(client: str, number: int) -> str:
    await effect("draft", client, number)
    return f"contract-{number}"


@activity
async def request_signature(document: str) -> Signature:
    await effect("request", document)
    await_completion()


@activity
async def archive(document: str, signer: str, copies: int) -> None:
    await effect("archive", document, signer, copies)


@activity
async def tell_sales(text: str) -> None:
    await effect("sales", text)


def next_number() -> int:
    return 1017


class Contract(Workflow):
    async def handle(self, client: str, owner: str) -> str:
        number = side_effect(next_number)
        document = await draft(client, number)
        signature = await request_signature(document)
        if signature.answer is Answer.DECLINED:
            await tell_sales(f"The client of {owner} has declined")
            return "declined"
        await sleep(1209600)
        await archive(document, signature.signer, signature.copies)
        await tell_sales(f"The contract with {client} is in force")
        return document
