"""What the scan reports as not repeatable."""

import pytest

from tests.definition.samples import workflow

IMPORTS = "import anyio, datetime, functools, os, random, secrets, time, uuid\n"


@pytest.mark.parametrize(
    ("use", "what", "replacement"),
    [
        ("time.time()", "time.time", "now()"),
        ("from time import monotonic as m; m()", "time.monotonic", "now()"),
        ("time.strftime('%Y')", "time.strftime", "now()"),
        ("datetime.datetime.now().date()", "datetime.datetime.now", "now()"),
        ("from datetime import datetime as d; d.utcnow()", "datetime.datetime.utcnow", "now()"),
        ("datetime.date.today()", "datetime.date.today", "now()"),
        ("time.sleep(1)", "time.sleep", "workflow.sleep()"),
        ("random.choice([1])", "random.choice", "workflow.random()"),
        ("random.Random()", "random.Random", "workflow.random()"),
        ("secrets.token_hex()", "secrets.token_hex", "side_effect"),
        ("os.urandom(4)", "os.urandom", "side_effect"),
        ("uuid.uuid1()", "uuid.uuid1", "uuid4()"),
        ("make = uuid.uuid4", "uuid.uuid4", "uuid4()"),
        ("os.environ.get('A')", "os.environ", "an activity"),
        ("os.getenv('A')", "os.getenv", "an activity"),
        ("anyio.create_task_group()", "anyio.create_task_group", "asyncio.TaskGroup"),
        ("anyio.move_on_after(1)", "anyio.move_on_after", "asyncio.timeout()"),
        ("side_effect(functools.partial(str, time.time()))", "time.time", "now()"),
        ("f = lambda: time.time(); side_effect(f); f()", "time.time", "now()"),
    ],
)
def test_use_is_reported_with_its_replacement(projects, use, what, replacement):
    (hazard,) = projects.define(workflow(use, IMPORTS)).hazards
    assert (hazard.location, hazard.what) == ("app.py:6", what)
    assert replacement in hazard.replacement
    assert str(hazard).startswith(f"app.py:6: {what} ")
    assert hazard.replacement in str(hazard)


def test_helper_is_reported_once_if_anything_calls_it_outside_side_effect(projects):
    files = {
        "app.py": workflow("side_effect(stamp); stamp(); stamp()", "from lib import stamp"),
        "lib.py": "import time\ndef stamp(): return time.time()",
    }
    assert [hazard.location for hazard in projects.define(files).hazards] == ["lib.py:3"]


@pytest.mark.parametrize(
    "text",
    [
        workflow("side_effect(lambda: time.time())"),
        workflow("side_effect(uuid.uuid4, uuid.UUID)"),
        workflow("side_effect(fn=functools.partial(os.getenv, 'A'))"),
        workflow("side_effect(f)", "def f(): return g()\ndef g(): return time.time()"),
        workflow("x = side_effect(f)\ndef g(): return x", "def f(): return time.time()"),
        workflow("def f(): return time.time()\nside_effect(f)"),
        workflow("side_effect(self.f)") + "    def f(self): return time.time()",
        workflow("await a()", "@activity\nasync def a(): return time.time()"),
        workflow("return CONFIG", "def load(): return os.getenv('A')\nCONFIG = load()"),
        workflow("rng: random.Random = random.Random(7)"),
        workflow("time = self; time.time(); now(); uuid4(); await sleep(1)"),
        workflow("datetime.timedelta(1); time.gmtime(0); uuid.UUID(int=1); os.path.join('a')"),
    ],
)
def test_repeatable_code_is_not_reported(projects, text):
    assert projects.define(IMPORTS + text).hazards == ()


def test_ordinary_libraries_need_no_allow_list(projects):
    definition = projects.define("""
        import logging, pydantic, yaml
        log = logging.getLogger(__name__)
        class Order(pydantic.BaseModel):
            id: str
            @pydantic.field_validator("id")
            @classmethod
            def trimmed(cls, id): return id.strip()
        ORDERS = pydantic.TypeAdapter(list[Order])
        class W(Workflow):
            async def handle(self, order: Order) -> str:
                log.info("%s", ORDERS.validate_python([order]))
                return yaml.safe_dump(order.model_dump())
    """)
    assert definition.hazards == ()
