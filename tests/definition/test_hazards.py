"""What the scan reports as not repeatable."""

import pytest

from driftway.definition import App
from driftway.model.errors import DefinitionError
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
        ("random.Random(None)", "random.Random", "workflow.random()"),
        ("began = time.time(); print(began); return began", "time.time", "now()"),
        ("print(await sleep(time.time()))", "time.time", "now()"),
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
    assert replacement in hazard.cure
    assert str(hazard).startswith(f"app.py:6: {what} ")
    assert hazard.cure in str(hazard)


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
        workflow("random.Random(x=7).random()"),
        workflow("logger.info('At %s', datetime.datetime.now().isoformat())"),
        workflow("began = time.time(); took = time.time() - began; logger.info(f'{took}')"),
        workflow("return time.time()  #Driftway : allow, because"),
        workflow("return max(\n    time.time(), 1\n)  # driftway: allow"),
        workflow("return Row().id", "class Row:\n id = 1\n def save(self): return os.getenv('A')"),
        workflow("isinstance(self, (int, random.Random))"),
        workflow("pass", "def age(): return time.time()")
        + "    @query\n    def q(self): return age()",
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


FACTORIES = """
import dataclasses, pydantic
@dataclasses.dataclass
class Line: id: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)
class Order(pydantic.BaseModel): at: float = pydantic.Field(default_factory=lambda: time.time())
"""


def test_default_factory_counts_where_the_code_builds_the_class(projects):
    built = projects.define(IMPORTS + workflow("Line(); Order()", FACTORIES))
    assert [hazard.what for hazard in built.hazards] == ["uuid.uuid4", "time.time"]
    assert projects.define(IMPORTS + workflow("line: Line; o: Order", FACTORIES)).hazards == ()


def test_default_factory_does_not_count_where_every_call_passes_the_field(projects):
    given = "Line(uuid4()); Line(id=uuid4()); Order(at=1)"
    assert projects.define(IMPORTS + workflow(given, FACTORIES)).hazards == ()
    (hazard,) = projects.define(IMPORTS + workflow(f"{given}; Line()", FACTORIES)).hazards
    assert hazard.what == "uuid.uuid4"


def test_a_payloads_validator_may_read_the_clock_unless_the_workflow_shares_its_helper(projects):
    before = """
import pydantic
def is_past(day): return day < datetime.date.today()
class Person(pydantic.BaseModel):
    born: datetime.date
    @pydantic.field_validator("born")
    @classmethod
    def check(cls, born): assert is_past(born); return born
"""
    assert projects.define(IMPORTS + workflow("Person(born=1)", before)).hazards == ()
    (hazard,) = projects.define(IMPORTS + workflow("Person(born=is_past(1))", before)).hazards
    assert hazard.what == "datetime.date.today"


STATE = """
import collections, contextvars, heapq, itertools, prometheus_client, types
SEEN, TABLE, NESTED = [], {"a": 1}, {"a": [1]}
GROUPS, NUMBERS = collections.defaultdict(list), itertools.count()
LIMIT, DICE, STATS = asyncio.Semaphore(1), random.Random(7), types.SimpleNamespace(runs=0)
BOOT, USER = str(uuid.uuid4()), contextvars.ContextVar("user")
RUNS = prometheus_client.Gauge("runs", "Runs", registry=None)
SOURCE = open(__file__); SOURCE.close()
total = 0
class Registry:
    known = []
    def __init__(self): self.names = set()
    def note(self, name): self.names.add(name)
    def has(self, name): return name in self.names
    def learn(self): self.known.append(1)
    @classmethod
    def count(cls): cls.calls = 1
REGISTRY = Registry()
import copy, dataclasses
@dataclasses.dataclass
class Mail: to: list
TEMPLATE, OPTIONS, EMPTY = Mail([]), {"cc": [], "n": 1}, {}
COUNTS, RATES = collections.defaultdict(int), collections.defaultdict(int)
@functools.cache
def cached(): return ["ops"]
def fill(into): into.append(1)
def gather(item, found=[]): found += [item]
def seen(): return SEEN
def fresh(items=[]): return items
def bump(stats=Registry()): stats.calls = 1
class Basket:
    def __init__(self, held): self.held = held
    def put(self): self.held.append(1)
    def stock(self, shelf=[]): self.top_up(shelf)
    def top_up(self, low): low.append(1)
def first(items=[1]): return items[0]
def padded(items=[]): items = list(items); items.append(0)
"""


@pytest.mark.parametrize(
    ("use", "what"),
    [
        ("SEEN.append(1)", "SEEN"),
        ("TABLE['b'] = 2", "TABLE"),
        ("TABLE['a'] += 2", "TABLE"),
        ("del TABLE['a']", "TABLE"),
        ("NESTED.get('a').clear()", "NESTED.get('a')"),
        ("GROUPS['a'].append(1)", "GROUPS['a']"),
        ("heapq.heappush(SEEN, 1)", "SEEN"),
        ("mine = SEEN or []; mine.append(1)", "mine"),
        ("self.seen = SEEN; self.seen.append(1)", "self.seen"),
        ("fill(SEEN)", "into"),
        ("STATS.runs += 1", "STATS.runs"),
        ("global total; total += 1", "The global total"),
        ("import app; app.total = 1", "app.total"),
        ("next(NUMBERS)", "NUMBERS"),
        ("DICE.random()", "DICE"),
        ("async with LIMIT: pass", "LIMIT"),
        ("REGISTRY.note('a')", "self.names"),
        ("Registry().learn()", "self.known"),
        ("Registry.count()", "cls.calls"),
        ("type(self).runs = 1", "type(self).runs"),
        ("self.__class__.runs = 1", "self.__class__.runs"),
        ("W.runs = 1", "W.runs"),
        ("seen().append(1)", "seen()"),
        ("fresh().append(1)", "fresh()"),
        ("bump()", "stats.calls"),
        ("Basket(SEEN).put()", "self.held"),
        ("Basket([]).stock()", "low"),
        ("for row in NESTED.values(): row.pop()", "row"),
        ("gather(1)", "found"),
        ("own = OPTIONS.copy(); own['cc'].append(1)", "own['cc']"),
        ("own = {**OPTIONS, 'n': 2}; own['cc'].append(1)", "own['cc']"),
        ("own = OPTIONS; own = dict(own); own['cc'].append(1)", "own['cc']"),
        ("(OPTIONS | {'n': 2})['cc'].append(1)", "(OPTIONS | {'n': 2})['cc']"),
        ("own = {'to': SEEN}; own['to'].append(1)", "own['to']"),
        ("for row in [SEEN]: row.append(1)", "row"),
        ("for key, row in NESTED.items(): row.append(key)", "row"),
        ("[row.pop() for row in list(NESTED.values())]", "row"),
        ("mail = Mail(to=SEEN); mail.to.append(1)", "mail.to"),
        ("Mail(SEEN).to.append(1)", "Mail(SEEN).to"),
        ("mail = dataclasses.replace(TEMPLATE); mail.to.append(1)", "mail.to"),
        ("own = Registry(); own.known.append(1)", "own.known"),
        ("to = cached(); to.append(1)", "to"),
        ("COUNTS[self.key]; return list(COUNTS)", "COUNTS"),
        ("return BOOT", "BOOT"),
        ("return SOURCE.read()", "SOURCE"),
    ],
)
def test_state_that_runs_would_share_is_reported(projects, use, what):
    hazards = projects.define(IMPORTS + workflow(use, STATE)).hazards
    assert [hazard.what for hazard in hazards] == [what]


def test_reading_shared_state_and_changing_a_copy_are_not_reported(projects):
    use = """\
for name in sorted(TABLE): print(TABLE[name], NESTED['a'][0], total, STATS.runs)
mine = dict(TABLE); mine['b'] = 2
some = SEEN[:]; some.append(first()); padded(); fill([]); REGISTRY.has('a'); Registry().note('a')
table = TABLE; table = table.copy(); table.clear()
Basket([]).put(); list(seen()).append(1)
n = EMPTY.get('a', 0); n += 1; m = OPTIONS['n']; m += RATES[n]; list(cached()).append(1)
a = {**OPTIONS, 'cc': []}; a['cc'].append(1); a['n'] += 1; a.pop('n'); a.update(b=1)
b = OPTIONS.copy(); b['cc'] = []; b['cc'].append(1); copy.deepcopy(OPTIONS)['cc'].append(1)
c = Mail(SEEN); c.to = list(c.to); c.to.append(1); dataclasses.replace(TEMPLATE, to=[]).to.append(1)
d = [SEEN]; d.append(1); e = SEEN + [1]; e.append(2); Registry().names.add(1)
USER.set('a'); RUNS.set(1); RUNS.inc()
async with asyncio.Semaphore(1): return TABLE"""
    assert projects.define(IMPORTS + workflow(use, STATE)).hazards == ()


def test_app_is_refused_with_every_hazard_but_its_module_imports(projects):
    text = workflow("time.time()\nos.getenv('A')\nasync with self.lock: pass", IMPORTS)
    module = projects.load(text + "    lock = asyncio.Lock()")
    with pytest.raises(DefinitionError) as refused:
        App.of(module)
    lines = str(refused.value).splitlines()
    assert [line.split()[:2] for line in lines[1:]] == [
        ["app.py:6:", "time.time"],
        ["app.py:7:", "os.getenv"],
        ["app.py:8:", "self.lock"],
    ]
    assert "# driftway: allow" in lines[0]


def test_code_that_ran_at_import_is_not_reported_but_a_decorators_wrapper_is(projects):
    before = """
KNOWN = {}
def register(fn):
    KNOWN[fn.__name__] = fn
    def timed(): return fn(), time.monotonic()
    return timed
@register
def price(): return 1
class Settings:
    def __init__(self): self.region = os.getenv("REGION")
SETTINGS = Settings()
class Base(Workflow):
    def __init_subclass__(cls): super().__init_subclass__(); KNOWN[cls.__name__] = cls
"""
    text = workflow("return price(), SETTINGS.region, isinstance(1, Settings)", before, "Base")
    assert [hazard.what for hazard in projects.define(IMPORTS + text).hazards] == ["time.monotonic"]
