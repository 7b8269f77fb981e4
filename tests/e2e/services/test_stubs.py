import pytest

from driftway.client import RunFailedError, UsageError
from driftway.definition import App
from driftway.model.errors import DefinitionError
from driftway.release import RefusedError, Rollouts, check, upgrade
from driftway.testing import WorkflowEnvironment
from driftway.workflow import ApplicationError, Workflow, activity, child, signal
from tests.space import until


@activity(name="score", queue="risk", stub=True)
async def score_stub(name: str) -> tuple[int, int]: ...


class ScreenStub(Workflow, name="Screen", queue="risk", stub=True):
    async def handle(self, name: str) -> str: ...


@activity(queue="risk")
async def score(name: str) -> tuple[int, int]:
    return len(name), 10


class Screen(ScreenStub, queue="risk"):
    async def handle(self, name: str) -> str:
        return f"{name} is clear"


class Onboard(Workflow):
    async def handle(self, id: str) -> str:
        return f"{await score_stub('Ada')} {await child(ScreenStub, 'Ada', id=id)}"


class ByName(Workflow):
    async def handle(self, id: str) -> str:
        return await child("Screen", "Bo", queue="risk", id=id)


class ByCode(Workflow, queue="shop"):
    async def handle(self, id: str) -> str:
        return f"{await score('Cy')} {await child(Screen, 'Cy', id=id)}"


class Risk:
    @activity(queue="risk", stub=True)
    async def limit(self, name: str) -> int: ...


class ByMethod(Workflow):
    async def handle(self) -> int:
        return await Risk.limit("Di")


async def markers_of_tasks(space):
    return [marker for (marker,) in await space.sql("SELECT marker FROM driftway.tasks")]


async def test_steps_in_another_service_get_its_marker(space, client):
    shop = space.worker(Onboard, ByName, ByCode, queues=["default", "shop"], compatibility="shop-1")
    # Like any worker that names no queues, this one also serves `default`.
    async with shop, space.worker(Screen, score, compatibility="risk-1"):
        for promoted in False, True:
            if promoted:
                await Rollouts(client).promote("risk-1", queues=["risk"])
            for parent in Onboard, ByName, ByCode:
                id = f"{parent.__name__}-{promoted}"
                run = await client.start(parent, id, compatibility="shop-1")
                assert (await run.result()).endswith("is clear")
                assert (await client.run(id).describe()).compatibility == "risk-1"
            async with space.client(compatibility="shop-1") as marked:
                assert await (await marked.start(ScreenStub, "Di")).result() == "Di is clear"
                assert await (await marked.start(score_stub, "Di")).result() == (2, 10)


@activity(name="score", queue="risk", stub=True)
async def outdated_score(name: str) -> int: ...


class OutdatedScreen(Workflow, name="Screen", queue="risk", stub=True):
    @signal
    def override(self) -> None: ...

    async def handle(self, customer: int) -> str: ...


async def test_check_compares_stubs_with_what_their_service_has_loaded(space, client):
    async def causes(*served):
        report = await check(client, *served, allow_empty=True)
        assert report.ok
        return "\n".join(finding.cause for finding in report.findings)

    outdated = ByName, outdated_score, OutdatedScreen
    assert await causes(*outdated) == ""
    async with space.worker(Screen, score):
        pass
    assert await causes(Onboard) == ""
    found = await causes(*outdated)
    assert "what score returns: the result is not int" in found
    assert "the argument name is not str" in found
    assert "the signal override of Screen, which its service does not have" in found


async def test_a_queue_of_the_same_build_keeps_the_marker_while_scaled_to_zero(space, client):
    async with space.worker(ByCode, compatibility="old"):
        await Rollouts(client).promote("old")
    async with space.worker(ByCode, queues=["shop"], compatibility="new"):
        run = await client.start(ByCode, "child", compatibility="new")
        assert await until(lambda: markers_of_tasks(space)) == ["new"]
        async with space.worker(score, compatibility="new"):
            await until(lambda: client.list(type="Screen"))
    assert (await client.run("child").describe()).compatibility == "new"
    await run.terminate()


async def test_a_call_to_another_service_follows_that_services_releases(space, client):
    rollouts = Rollouts(client)
    await rollouts.promote("risk-1", queues=["risk"], force=True)
    async with space.worker(Onboard, compatibility="shop-1") as worker:
        assert worker.queues == ["default"]
        run = await client.start(Onboard, "child")
        assert await until(lambda: markers_of_tasks(space)) == ["risk-1"]
    await run.reset(1)
    assert (await upgrade(client, Onboard, from_marker="shop-1", to="shop-2")).moved == 1
    assert await markers_of_tasks(space) == ["risk-1"]

    await rollouts.promote("risk-2", queues=["risk"], force=True)
    with pytest.raises(RefusedError, match=run.id):
        await rollouts.retire("risk-1")
    await upgrade(client, Screen, score, from_marker="risk-1", to="risk-2")
    await rollouts.retire("risk-1")
    async with (
        space.worker(Onboard, compatibility="shop-2"),
        space.worker(Screen, score, compatibility="risk-2"),
    ):
        assert await run.result() == "(3, 10) Ada is clear"


async def test_the_test_kit_asks_for_a_fake_of_each_stub(shared_servers):
    async with WorkflowEnvironment(Onboard, ByMethod, servers=shared_servers) as env:
        env.replace(Risk.limit, len)
        assert await (await env.client.start(ByMethod)).result() == 2
        with pytest.raises(RunFailedError, match="score is a stub"):
            await (await env.client.start(Onboard, "a")).result()
        env.replace(score_stub, lambda name: (1, 2))
        run = await env.client.start(Onboard, "b")
        with pytest.raises(UsageError, match="Screen is a stub"):
            await run.result()
        await env.deploy(Onboard, ByMethod, Screen)
        assert await run.result() == "(1, 2) Ada is clear"


async def test_a_placeholder_that_is_not_declared_a_stub_is_refused():
    @activity(queue="risk")
    async def rate() -> int:
        """Owned by another team."""

    @activity
    def count() -> int | None: ...

    @activity(queue="mail")
    async def notify() -> None: ...

    @activity(queue="mail")
    async def ignore() -> None:
        pass

    class Ledger:
        @activity
        async def total(self) -> int: ...

    class Audit(Workflow, queue="risk"):
        async def handle(self) -> None: ...

    for item in rate, Audit:
        with pytest.raises(DefinitionError, match="declare it with stub=True"):
            App.of(item)
    for call in count, notify, Ledger().total:
        with pytest.raises(ApplicationError, match="declare it with stub=True"):
            await call()
    assert await ignore() is None
    with pytest.raises(DefinitionError, match="Stubs are never served"):
        App.of(score_stub, ScreenStub)
