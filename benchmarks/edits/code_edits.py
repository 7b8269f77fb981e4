"""Edits to what workflow code does. None of them knows whether it is harmful."""

import ast
import textwrap

from benchmarks.edits.source import (
    Slot,
    Source,
    decorator_of,
    expression,
    fields,
    nodes,
    statements,
)

API = "driftway.workflow"
_NEW_STEPS = ("screen_for_fraud", "record_audit", "sync_crm", "emit_metric")


def _new_activity(source: Source) -> str:
    name = source.pick(_NEW_STEPS)
    source.define(f"@activity\nasync def {name}() -> int:\n await effect({name!r})\n return 1")
    return name


def _guard(source: Source, *, in_flight: bool = False) -> str:
    source.use(API, "patched")
    return f"patched('change-{source.draw.randint(1, 99)}'{', in_flight=True' * in_flight})"


def _log(source: Source, slot: Slot, value: str) -> None:
    source.use(API, "logger")
    slot.insert(f"logger.info('Progress: %s', {value})")


def _step_pair(source: Source) -> tuple[Slot, ast.stmt, ast.stmt]:
    steps = source.steps()
    awaited = [slot.statement for slot in steps]
    slot = source.pick(s for s in steps if any(n in awaited for n in s.block[s.index + 1 :][:1]))
    return slot, slot.statement, slot.block[slot.index + 1]


def _patch(source: Source) -> Slot:
    guards = [slot for slot in source.slots() if isinstance(slot.statement, ast.If)]
    return source.pick(s for s in guards if ast.unparse(s.statement.test).startswith("patched("))


def _known_values(source: Source, slot: Slot) -> list[tuple[str, str]]:
    """Return expressions that have a value at this position, each with its annotation."""
    known = [(a.arg, ast.unparse(a.annotation)) for a in slot.function.args.args[1:]]
    returns = {activity.name: ast.unparse(activity.returns) for activity in source.activities()}
    for earlier in source.slots([slot.function]):
        line, rest = earlier.statement, earlier.block[earlier.index + 1 :]
        if isinstance(line, ast.Assign) and any(slot.statement in ast.walk(n) for n in rest):
            target, value = ast.unparse(line.targets[0]), line.value
            if isinstance(value, ast.Await) and ast.unparse(value.value.func) in returns:
                known.append((target, returns[value.value.func.id]))
    models = {model.name: fields(model) for model in source.models()}
    return known + [
        (f"{name}.{field.target.id}", ast.unparse(field.annotation))
        for name, annotation in known
        for field in models.get(annotation, ())
    ]


def _acting_slots(source: Source) -> list[Slot]:
    return source.slots(source.bodies() + [h for h in source.handlers() if not _is_query(h)])


def _is_query(handler: ast.AST) -> bool:
    return decorator_of(handler) == "query"


def add_step(source: Source) -> None:
    source.pick(source.slots()).insert(f"await {_new_activity(source)}()")


def add_step_with_patch(source: Source) -> None:
    source.pick(source.slots()).insert(f"if {_guard(source)}: await {_new_activity(source)}()")


def add_step_for_runs_in_flight(source: Source) -> None:
    guard = _guard(source, in_flight=True)
    source.pick(source.slots()).insert(f"if {guard}: await {_new_activity(source)}()")


def add_step_with_get_version(source: Source) -> None:
    source.use(API, "get_version")
    source.use(API, "DEFAULT_VERSION")
    call = f"get_version('extra-step', {source.pick(['DEFAULT_VERSION', '1'])}, 1)"
    source.pick(source.slots()).insert(f"if {call} == 1: await {_new_activity(source)}()")


def add_last_step(source: Source) -> None:
    ends = [slot for slot in source.slots() if isinstance(slot.statement, ast.Return)]
    source.pick(ends).insert(f"await {_new_activity(source)}()")


def use_a_patched_steps_result_later(source: Source) -> None:
    slot = source.pick(slot for slot in source.slots() if slot.index + 1 < len(slot.block))
    later = slot._replace(index=source.draw.randrange(slot.index + 1, len(slot.block)))
    _log(source, later, "score")
    default = source.pick(["", "score = 0\n"])
    slot.insert(f"{default}if {_guard(source)}: score = await {_new_activity(source)}()")


def add_sleep(source: Source) -> None:
    source.use(API, "sleep")
    source.pick(source.slots()).insert("await sleep(43200)")


def remove_step(source: Source) -> None:
    source.pick(source.steps()).replace("pass")


def remove_step_with_patch(source: Source) -> None:
    slot = source.pick(source.steps())
    slot.replace(f"if not {_guard(source)}: {ast.unparse(slot.statement)}")


def replace_step(source: Source) -> None:
    source.pick(source.steps()).replace(f"await {_new_activity(source)}()")


def replace_step_with_patch(source: Source) -> None:
    slot = source.pick(source.steps())
    old = ast.unparse(slot.statement)
    slot.replace(f"if {_guard(source)}: await {_new_activity(source)}()\nelse: {old}")


def swap_steps(source: Source) -> None:
    slot, first, second = _step_pair(source)
    slot.block[slot.index : slot.index + 2] = [second, first]


def run_steps_in_parallel(source: Source) -> None:
    slot, *pair = _step_pair(source)
    source.use("asyncio", "asyncio")
    calls = ", ".join(ast.unparse(step.value.value) for step in pair)
    slot.replace(f"await asyncio.gather({calls})", 2)


def catch_a_steps_failure(source: Source) -> None:
    source.use(API, "ActivityError")
    source.use(API, "logger")
    slot = source.pick(source.steps())
    step = ast.unparse(slot.statement)
    slot.replace(f"try: {step}\nexcept ActivityError: logger.warning('The step failed')")


def extract_a_method(source: Source) -> None:
    slot = source.pick(source.steps())
    local = {node.arg for node in nodes(slot.function, ast.arg)} | {
        name.id for name in nodes(slot.function, ast.Name) if isinstance(name.ctx, ast.Store)
    }
    used = ", ".join(sorted(local & {n.id for n in nodes(slot.statement, ast.Name)} - {"self"}))
    [owner] = [cls for cls in source.workflows() if slot.function in cls.body]
    owner.body += statements(f"async def do_step(self, {used}): {ast.unparse(slot.statement)}")
    slot.replace(f"await self.do_step({used})")


def pass_arguments_by_keyword(source: Source) -> None:
    activity = source.pick(a for a in source.activities() if source.calls(a.name))
    call = source.pick(source.calls(activity.name))
    pairs = zip(activity.args.args, call.args, strict=False)
    call.args, call.keywords = [], [ast.keyword(name.arg, value) for name, value in pairs]


def change_a_duration(source: Source) -> None:
    timeouts = [k.value for k in nodes(source.tree, ast.keyword) if k.arg == "timeout"]
    duration = source.pick([call.args[0] for call in source.calls("sleep")] + timeouts)
    duration.value = int(duration.value * source.pick([0.5, 2, 3]))


def reword_a_message(source: Source) -> None:
    texts = [node for body in source.bodies() for node in nodes(body, ast.Constant)]
    text = source.pick(node for node in texts if str(node.value).count(" ") > 1)
    text.value = source.pick(["Hello! ", "Update: ", "Dear customer, "]) + text.value


def change_a_number(source: Source) -> None:
    constant = source.pick(source.constants(ast.Constant)).value
    constant.value = max(1, round(constant.value * source.pick([0.5, 0.75, 1.25, 1.5, 2])))


def change_a_list(source: Source) -> None:
    items = source.pick(source.constants(ast.List)).value.elts
    at = source.draw.randrange(len(items))
    match source.pick(["append", "insert", "remove", "reverse"]):
        case "append":
            items.append(ast.Constant("extra"))
        case "insert":
            items.insert(at, ast.Constant("extra"))
        case "remove":
            del items[at]
        case _:
            items.reverse()


def change_a_condition(source: Source) -> None:
    slot = source.pick(s for s in _acting_slots(source) if isinstance(s.statement, ast.If))
    numbers = [name for name, annotation in _known_values(source, slot) if annotation == "int"]
    clause = f"{source.pick(['and', 'or'])} {source.pick(numbers)} > {source.pick([0, 100, 10**6])}"
    slot.statement.test = expression(f"({ast.unparse(slot.statement.test)}) {clause}")


def change_what_a_handler_stores(source: Source) -> None:
    slots = source.slots(h for h in source.handlers() if not _is_query(h))
    slot = source.pick(s for s in slots if isinstance(s.statement, ast.Assign))
    target, value = ast.unparse(slot.statement.targets[0]), ast.unparse(slot.statement.value)
    if isinstance(slot.statement.value, ast.BinOp):
        slot.replace(f"{target} = {source.pick(['{} + 20', '({}) // 10 * 10']).format(value)}")
    else:
        text = source.pick(name for name, kind in _known_values(source, slot) if kind == "str")
        slot.insert(f"{text} = {text}.{source.pick(['strip', 'lower', 'upper'])}()")


def log_a_value(source: Source) -> None:
    slot = source.pick(_acting_slots(source))
    _log(source, slot, source.pick(_known_values(source, slot))[0])


def log_a_computed_value(source: Source) -> None:
    """The expression suits the value's type, but may overlook None or zero."""
    slot = source.pick(_acting_slots(source))
    forms = {"str": "{}.upper()", "str | None": "{}.upper()", "int": "100 // {}"}
    name, kind = source.pick(pair for pair in _known_values(source, slot) if pair[1] in forms)
    _log(source, slot, forms[kind].format(name))


def make_a_typo(source: Source) -> None:
    """Misspell a variable or an attribute."""
    root = source.pick(_acting_slots(source)).statement
    node = source.pick(n for n in nodes(root, ast.Name | ast.Attribute) if type(n.ctx) is ast.Load)
    attribute = "id" if isinstance(node, ast.Name) else "attr"
    setattr(node, attribute, getattr(node, attribute) + "s")


def draw_another_id(source: Source) -> None:
    drawing = [slot for slot in source.slots() if source.calls("uuid4")]
    _log(source, source.pick(drawing), "uuid4()")


def set_a_search_attribute(source: Source) -> None:
    source.use(API, "set_attributes")
    source.pick(source.slots()).insert("set_attributes(stage='working')")


def deprecate_a_patch(source: Source) -> None:
    slot = _patch(source)
    source.use(API, "deprecate_patch")
    branch = "\n".join(map(ast.unparse, slot.statement.body))
    slot.replace(f"deprecate_patch({ast.unparse(slot.statement.test.args[0])})\n{branch}")


def delete_a_patch(source: Source) -> None:
    slot = _patch(source)
    slot.replace("\n".join(map(ast.unparse, slot.statement.body)))


def rename_a_patch(source: Source) -> None:
    source.pick(source.calls("patched") + source.calls("get_version")).args[0].value += "-v2"


def add_a_handler(source: Source) -> None:
    kind = source.pick(["signal", "update", "query"])
    source.use(API, kind)
    body = "self.note = note" if kind == "signal" else "return note"
    returns = "None" if kind == "signal" else "str"
    code = f"@{kind}\ndef annotate(self, note: str) -> {returns}: {body}"
    source.pick(source.workflows()).body += statements(code)


def remove_a_handler(source: Source) -> None:
    handler = source.pick(source.handlers())
    gone = [handler, *source.validators(handler)]
    for cls in source.workflows():
        cls.body = [node for node in cls.body if node not in gone]


def change_activity_options(source: Source) -> None:
    source.use(API, "Retry")
    options = source.pick(["timeout=600", "retry=Retry(max_attempts=10)", "heartbeat_timeout=900"])
    # An activity that waits for its token would time out, as it should, when the clock skips.
    chosen = source.pick(a for a in source.activities() if "await_completion" not in ast.unparse(a))
    chosen.decorator_list = [expression(f"activity({options})")]


def change_an_activitys_body(source: Source) -> None:
    activity = source.pick(source.activities())
    body = textwrap.indent("\n".join(map(ast.unparse, activity.body)), " ")
    source.use(API, "logger")
    activity.body = statements(f"try:\n{body}\nfinally: logger.debug('Done')")


def move_a_definition(source: Source) -> None:
    activity = source.pick(source.activities())
    source.tree.body.remove(activity)
    source.tree.body.append(activity)


KINDS = (
    add_step,
    add_step_with_patch,
    add_step_for_runs_in_flight,
    add_step_with_get_version,
    add_last_step,
    use_a_patched_steps_result_later,
    add_sleep,
    remove_step,
    remove_step_with_patch,
    replace_step,
    replace_step_with_patch,
    swap_steps,
    run_steps_in_parallel,
    catch_a_steps_failure,
    extract_a_method,
    pass_arguments_by_keyword,
    change_a_duration,
    reword_a_message,
    change_a_number,
    change_a_list,
    change_a_condition,
    change_what_a_handler_stores,
    log_a_value,
    log_a_computed_value,
    make_a_typo,
    draw_another_id,
    set_a_search_attribute,
    deprecate_a_patch,
    delete_a_patch,
    rename_a_patch,
    add_a_handler,
    remove_a_handler,
    change_activity_options,
    change_an_activitys_body,
    move_a_definition,
)
