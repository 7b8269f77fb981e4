from datetime import timedelta
from decimal import Decimal
from unittest.mock import AsyncMock

import pytest

from driftway.client import UpdateRefusedError
from examples import approval
from examples.approval import ApproveExpense, Decision, Expense

EXPENSE = Expense("sales", Decimal("420.50"))


@pytest.fixture
def ask():
    return AsyncMock(return_value=None)


@pytest.fixture
def pay():
    return AsyncMock(return_value=None)


@pytest.fixture
async def run(workflow_env, ask, pay):
    fakes = {approval.ask_approvers: ask, approval.reimburse: pay}
    await workflow_env.deploy(approval, replace=fakes)
    return await workflow_env.client.start(ApproveExpense, EXPENSE)


async def test_an_approved_expense_is_paid_once(workflow_env, run, ask, pay):
    await workflow_env.sleep(timedelta(days=3))
    assert await run.query(ApproveExpense.status) == "waiting"
    assert await run.update(ApproveExpense.decide, Decision("finance", True)) == "approved"
    assert await run.result() == "approved"
    assert ask.await_count == 2
    pay.assert_awaited_once_with(EXPENSE)


async def test_the_owner_cannot_approve_and_a_rejection_pays_nothing(run, pay):
    with pytest.raises(UpdateRefusedError, match="their own expense"):
        await run.update(ApproveExpense.decide, Decision("sales", True))
    await run.update(ApproveExpense.decide, Decision("finance", False))
    assert await run.result() == "rejected"
    pay.assert_not_awaited()


async def test_with_no_decision_it_reminds_for_a_week_and_expires(run, ask, pay):
    assert await run.result() == "expired"
    assert ask.await_count == 4
    pay.assert_not_awaited()
