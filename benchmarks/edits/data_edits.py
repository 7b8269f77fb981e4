"""Edits to names, signatures and stored types. Each one also updates the code that uses them."""

import ast

from benchmarks.edits.source import (
    Function,
    Source,
    decorator_of,
    expression,
    fields,
    nodes,
    parameters,
    statements,
)


def _other_value(source: Source, value: ast.expr) -> ast.expr:
    if isinstance(value, ast.Attribute):
        [cls] = [cls for cls in source.enums() if cls.name == value.value.id]
        others = [m.targets[0].id for m in cls.body if m.targets[0].id != value.attr]
        return ast.Attribute(value.value, source.pick(others))
    match value.value:
        case bool(flag):
            return ast.Constant(not flag)
        case int(number):
            return ast.Constant(number + 5)
        case _:
            return ast.Constant("standard")


def _keep_name(source: Source, function: Function) -> bool:
    """Decide whether the author remembers to keep the stored name, and if so, write that."""
    if keep := source.pick([True, False]):
        function.decorator_list = [expression(f"{decorator_of(function)}(name={function.name!r})")]
    return keep


def _field(source: Source) -> tuple[ast.ClassDef, ast.AnnAssign]:
    return source.pick((model, field) for model in source.models() for field in fields(model))


def _with_validators(source: Source, function: Function) -> list[Function]:
    return [function, *source.validators(function)]


def rename_a_variable(source: Source) -> None:
    body = source.pick(source.bodies())
    stored = {name.id for name in nodes(body, ast.Name) if isinstance(name.ctx, ast.Store)}
    name = source.pick(sorted(stored - {parameter.arg for parameter in parameters(body)}))
    source.rename(body, name, f"the_{name}")


def rename_an_attribute(source: Source) -> None:
    stored = [a for a in nodes(source.tree, ast.Attribute) if isinstance(a.ctx, ast.Store)]
    name = source.pick(a.attr for a in stored if ast.unparse(a.value) == "self")
    source.rename_attribute(name, f"_{name}", of_self=True)


def rename_an_activity(source: Source) -> None:
    activity = source.pick(source.activities())
    old, new = activity.name, f"do_{activity.name}"
    if not _keep_name(source, activity):
        source.renames[old] = new
    source.rename(source.tree, old, new)


def rename_a_handler(source: Source) -> None:
    handler = source.pick(source.handlers())
    old, new = handler.name, f"on_{handler.name}"
    for validator in source.validators(handler):
        validator.decorator_list = [expression(f"{new}.validator")]
    if not _keep_name(source, handler):
        source.renames[old] = new
    handler.name = new


def rename_a_workflow(source: Source) -> None:
    cls = source.pick(source.workflows())
    old, new = cls.name, f"{cls.name}Workflow"
    if source.pick([True, False]):
        cls.keywords.append(ast.keyword("name", ast.Constant(old)))
    else:
        source.renames[old] = new
    source.rename(source.tree, old, new)


def rename_a_type(source: Source) -> None:
    old = source.pick(source.models() + source.enums()).name
    source.renames[old] = f"{old}Data"
    source.rename(source.tree, old, f"{old}Data")


def rename_a_parameter(source: Source) -> None:
    function = source.pick(f for f in source.receivers() if parameters(f))
    old = source.pick(parameters(function)).arg
    source.renames[f"{function.name}({old})"] = f"the_{old}"
    source.rename(function.args, old, f"the_{old}")
    for statement in function.body:
        source.rename(statement, old, f"the_{old}")


def swap_parameters(source: Source) -> None:
    function = source.pick(source.receivers())
    listed = function.args.args
    required = range(
        len(listed) - len(parameters(function)), len(listed) - len(function.args.defaults)
    )
    at = source.pick(required[:-1])
    listed[at], listed[at + 1] = listed[at + 1], listed[at]
    for call, first in source.argument_lists(function):
        index = first + at - required.start
        call.args[index], call.args[index + 1] = call.args[index + 1], call.args[index]


def add_an_optional_parameter(source: Source) -> None:
    for function in _with_validators(source, source.pick(source.receivers())):
        function.args.args.append(ast.arg("trace_id", expression("str | None")))
        function.args.defaults.append(ast.Constant(None))


def add_a_required_parameter(source: Source) -> None:
    chosen = source.pick(source.receivers())
    at = len(parameters(chosen)) - len(chosen.args.defaults)
    for function in _with_validators(source, chosen):
        listed = function.args.args
        listed.insert(
            len(listed) - len(function.args.defaults), ast.arg("tenant", expression("str"))
        )
    for call, first in source.argument_lists(chosen):
        call.args.insert(first + at, ast.Constant("main"))


def change_a_parameters_default(source: Source) -> None:
    defaults = source.pick(f.args.defaults for f in source.receivers() if f.args.defaults)
    defaults[-1] = _other_value(source, defaults[-1])


def rename_a_field(source: Source) -> None:
    old = _field(source)[1].target.id
    new = source.renames[old] = f"{old}_value"
    source.rename_attribute(old, new, of_self=False)
    for model in source.models():
        source.rename(model, old, new)
        for call in source.calls(model.name):
            for keyword in call.keywords:
                keyword.arg = new if keyword.arg == old else keyword.arg


def add_an_optional_field(source: Source) -> None:
    field = source.pick(["priority: int = 0", "tenant: str | None = None", "test: bool = False"])
    source.pick(source.models()).body += statements(field)


def add_a_required_field(source: Source) -> None:
    model = source.pick(source.models())
    model.body[:0] = statements("tenant: str")
    for call in source.calls(model.name):
        call.keywords.append(ast.keyword("tenant", ast.Constant("main")))


def remove_an_unused_field(source: Source) -> None:
    used = {node.attr for node in nodes(source.tree, ast.Attribute)}
    model, field = source.pick(
        (model, f) for model in source.models() for f in fields(model) if f.target.id not in used
    )
    model.body.remove(field)


def change_a_fields_default(source: Source) -> None:
    field = source.pick(f for model in source.models() for f in fields(model) if f.value)
    field.value = _other_value(source, field.value)


def reorder_fields(source: Source) -> None:
    model = source.pick(source.models())
    source.draw.shuffle(model.body)
    model.body.sort(key=lambda field: field.value is not None)


def widen_a_type(source: Source) -> None:
    typed = [p for f in source.activities() + source.bodies() for p in parameters(f)]
    typed += [field for model in source.models() for field in fields(model)]
    chosen = source.pick(node for node in typed if "None" not in ast.unparse(node.annotation))
    chosen.annotation = expression(f"{ast.unparse(chosen.annotation)} | None")


def narrow_a_type(source: Source) -> None:
    optional = [f for m in source.models() for f in fields(m) if type(f.annotation) is ast.BinOp]
    field = source.pick(optional)
    field.annotation, field.value = field.annotation.left, ast.Constant("")


def constrain_a_field(source: Source) -> None:
    model = source.pick(model for model in source.models() if model.bases)
    field = source.pick(f for f in fields(model) if ast.unparse(f.annotation) in ("int", "str"))
    source.use("typing", "Annotated")
    source.use("pydantic", "Field")
    kind = ast.unparse(field.annotation)
    limit = f"{'le' if kind == 'int' else 'max_length'}={source.pick([3, 5, 10_000])}"
    field.annotation = expression(f"Annotated[{kind}, Field({limit})]")


def switch_dataclass_and_pydantic(source: Source) -> None:
    model = source.pick(source.models())
    if model.bases:
        source.use("dataclasses", "dataclass")
        model.bases, model.decorator_list = [], [expression("dataclass")]
    else:
        source.use("pydantic", "BaseModel")
        model.bases, model.decorator_list = [expression("BaseModel")], []


def add_an_enum_member(source: Source) -> None:
    members = source.pick(source.enums()).body
    value = "enum.auto()" if isinstance(members[0].value, ast.Call) else "'other'"
    at = source.draw.randint(0, len(members))
    members[at:at] = statements(f"OTHER = {value}")


def sort_enum_members(source: Source) -> None:
    source.pick(source.enums()).body.sort(key=lambda member: member.targets[0].id)


def rename_an_enum_member(source: Source) -> None:
    target = source.pick(source.pick(source.enums()).body).targets[0]
    new = source.renames[target.id] = f"IS_{target.id}"
    source.rename_attribute(target.id, new, of_self=False)
    target.id = new


def change_an_enum_value(source: Source) -> None:
    values = [member.value for cls in source.enums() for member in cls.body]
    value = source.pick(value for value in values if isinstance(value, ast.Constant))
    value.value = value.value.upper()


KINDS = (
    rename_a_variable,
    rename_an_attribute,
    rename_an_activity,
    rename_a_handler,
    rename_a_workflow,
    rename_a_type,
    rename_a_parameter,
    swap_parameters,
    add_an_optional_parameter,
    add_a_required_parameter,
    change_a_parameters_default,
    rename_a_field,
    add_an_optional_field,
    add_a_required_field,
    remove_an_unused_field,
    change_a_fields_default,
    reorder_fields,
    widen_a_type,
    narrow_a_type,
    constrain_a_field,
    switch_dataclass_and_pydantic,
    add_an_enum_member,
    sort_enum_members,
    rename_an_enum_member,
    change_an_enum_value,
)
