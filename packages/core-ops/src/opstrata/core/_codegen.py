"""Write the two functions through which an op is called.

Both have the op's own parameters, because `*args`, a loop over arguments or one more frame would
each cost a tenth of the whole call. `kernel` is what the dispatcher runs. `call` is what users
hold: it skips the dispatcher when that would do nothing but run `kernel`. The two share the lines
that run the body, so they cannot disagree. Every other name starts with `_op_`, clear of the op's.
"""

import linecache
from collections.abc import Callable, Iterable
from typing import Any

import torch

from opstrata.core import _torch
from opstrata.core._schema import EMPTY, Parameter, Schema
from opstrata.core._types import Type

# The dispatcher converts any other value, so only these may take the shortcut.
_EXACT = {
    "bool": "_op_type({0}) is _op_bool",
    "SymInt": "(_op_type({0}) is _op_int and -2**62 <= {0} < 2**62)",
    "float": "_op_type({0}) is _op_float",
    "Scalar": "(_op_type({0}) is _op_float or _op_type({0}) is _op_int and -2**62 <= {0} < 2**62)",
    "str": "_op_type({0}) is _op_str",
    "ScalarType": "_op_type({0}) is _op_dtype",
    "Device": "_op_type({0}) is _op_device",
}
CONSTANTS: dict[str, Any] = {
    **{f"_op_{f.__name__}": f for f in (bool, int, float, str, type, len, all, list, tuple)},
    "_op_Size": torch.Size,
    "_op_Tensor": torch.Tensor,
    "_op_dtype": torch.dtype,
    "_op_device": torch.device,
    "_op_is_dynamo": torch.compiler.is_dynamo_compiling,
    "_op_is_compiling": torch.compiler.is_compiling,
    "_op_grad": torch.is_grad_enabled,
    "_op_function_mode": _torch.function_mode_active,
    "_op_profiler": _torch.profiler_active,
    "_op_forward_ad": _torch.forward_ad,
    "_op_size": _torch.leading_size,
    "_op_bump": _torch.bump_versions,
    "_op_shares": _torch.shares_storage,
}


def define(name: str, lines: list[str], schema: Schema, scope: dict[str, Any]) -> Any:
    """Execute a function's source in `scope`, so that tracebacks can show it."""
    scope.update({f"_op_default_{p.name}": p.default for p in schema.parameters})
    function = lines[0][len("def ") : lines[0].index("(")]
    filename, source = f"<opstrata {name} {function}>", "\n".join(lines) + "\n"
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    exec(compile(source, filename, "exec"), scope)
    return scope.pop(function)


def predicate(
    name: str, schema: Schema, expression: str, names: dict[str, Any]
) -> Callable[..., Any]:
    """A function of the op's arguments; in `expression`, `...` stands for passing them all on."""
    body = f"    return {expression.replace('...', _passed(schema))}"
    scope = {f"_op_{key}": value for key, value in names.items()}
    return define(name, [f"def accepts({_declared(schema)}):", body], schema, scope)  # type: ignore[no-any-return]


def kernel_source(schema: Schema, *, selects: bool, contiguous: bool) -> list[str]:
    passed = _passed(schema)
    lines = _convert(p for p in schema.parameters if p.type.container is not list)
    if selects:
        key = "".join(f"{_selection_key(p)}, " for p in schema.parameters if _selects_on(p))
        lines += [
            f"_op_key = ({key})",
            f"_op_steps = _op_plans.get(_op_key) or _op_plan(_op_key, {_named(schema)})",
            "_op_run = None",
        ]
    elif schema.tensors and (schema.mutated or schema.results):
        lines += [
            f"if _op_grad() and _op_needs_grad({_values(schema.tensors)}):",
            f"    return _op_without_backward({passed})",
        ]
    # A first call always comes this way.
    lines += _run(schema, selects, contiguous, thorough=selects)
    return [f"def kernel({_declared(schema)}):", *_indent(lines)]


def call_source(
    schema: Schema, op_name: str, *, selects: bool, contiguous: bool, deferred: bool
) -> list[str]:
    passed = _passed(schema)
    packet, _, overload = op_name.partition(".")
    inline = [
        "if _op_inlining.on and _op_is_compiling():",
        f"    return _op_inline({passed})",
    ] * selects
    define_now = ["_op_define()"] * deferred
    traced = f"return _op_getattr(_op_namespace, {packet!r}).{overload or 'default'}({passed})"
    lines = ["if _op_is_dynamo():", *_indent([*inline, *define_now, traced])]
    exact = [_is_exact(p.name, p.type) for p in schema.parameters if p.type.name != "Tensor"]
    simple_results = all(result.name == "Tensor" for result in schema.results) and not (
        schema.returns_tuple and len(schema.results) == 1
    )
    if _torch.SHORTCUT_AVAILABLE and schema.tensors and None not in exact and simple_results:
        conditions = [*map(str, exact), "not (_op_function_mode() or _op_profiler())"]
        conditions += ["_op_forward_ad._current_level < 0"] * selects
        guarded = ", ".join(
            f"_op_absent[{i}] if {p.name} is None else {p.name}" if p.type.optional else p.name
            for i, p in enumerate(schema.tensors)
        )
        lists = (p for p in schema.parameters if p.type.element is not None)
        size = f"_op_size({schema.tensors[0].name})"
        by_size = [
            "if _op_split is not None:",
            f"    _op_run = _op_split[1] if {size} <= _op_split[0] else _op_split[2]",
        ]
        hit = [
            f"if _op_check({guarded}) and (_op_no_grads or not _op_grad()):",
            *_indent([*_convert(lists), *by_size * selects, *_run(schema, selects, contiguous)]),
        ]
        row = "_op_check, _op_no_grads, _op_run, _op_split, _op_steps"
        lines += [
            f"if {' and '.join(conditions)}:",
            # The first row stands apart because starting a loop costs a twentieth of the call.
            f"    {row} = _op_table.first",
            *_indent(hit),
            f"    for {row} in _op_table.rest:",
            *_indent(hit, 2),
            f"    _op_admit(({guarded},), {_named(schema)})",
        ]
    lines += [*inline, *define_now, f"return _op_overload({passed})"]
    return [f"def call({_declared(schema)}):", *_indent(lines)]


def _run(schema: Schema, selects: bool, contiguous: bool, thorough: bool = False) -> list[str]:
    passed = _passed(schema)
    lines = [
        "if _op_run is None:",
        "    for _op_accepts, _op_run in _op_steps:",
        f"        if _op_accepts is None or _op_accepts({passed}):",
        "            break",
    ] * selects
    mutated = [p for p in schema.tensors if p.mutated]
    if mutated:
        # A kernel that writes through pointers leaves version counters, and so autograd, unaware.
        bare = all(p.type == Type("Tensor") for p in mutated)
        lines += [f"_op_bump({'' if bare else '_op_tensors_in'}({_values(mutated)}))"]
    return [
        *lines,
        f"_op_out = {'_op_run' if selects else '_op_body'}({passed})",
        f"if {_needs_settling(schema, contiguous, thorough)}:",
        f"    return _op_settle(_op_out, {_values(schema.tensors)})",
        "return _op_out",
    ]


def _needs_settling(schema: Schema, contiguous: bool, thorough: bool) -> str:
    """A cheap test that is false for the usual, well-behaved result."""
    if not schema.results:
        return "_op_out is not None"
    if any(t.name != "Tensor" for t in (*schema.results, *(p.type for p in schema.tensors))):
        return "True"
    outputs, tests = ["_op_out"], []
    if schema.returns_tuple:
        outputs = [f"_op_out[{i}]" for i in range(len(schema.results))]
        tests = [f"_op_type(_op_out) is not _op_tuple or _op_len(_op_out) != {len(outputs)}"]
    for i, out in enumerate(outputs):
        tests += [f"_op_type({out}) is not _op_Tensor"]
        tests += [
            f"{out} is {other}" for other in (*(p.name for p in schema.tensors), *outputs[:i])
        ]
        # Looking for views is slow, so it starts once the op is traced or has needed settling.
        shared = [
            (p, f"{p.name} is not None and _op_shares({out}, {p.name})") for p in schema.tensors
        ]
        tests += [test for p, test in shared if p.mutated]
        if read := [test for p, test in shared if not p.mutated]:
            tests += [f"{'_op_wary and ' * (not thorough)}({' or '.join(read)})"]
        tests += [f"not {out}.is_contiguous()"] * contiguous
    return " or ".join(tests)


def _is_exact(value: str, type_: Type) -> str | None:
    if type_.element is None:
        test = _EXACT[type_.name].format(value) if type_.name in _EXACT else None
    elif type_.element.element is None and (each := _is_exact("_op_each", type_.element)):
        test = (
            f"(_op_type({value}) in (_op_list, _op_tuple, _op_Size)"
            f" and _op_all({each} for _op_each in {value}))"
        )
    else:
        test = None
    return f"({value} is None or {test})" if test and type_.optional else test


def _selects_on(p: Parameter) -> bool:
    return p.type.holds_tensors or p.type.name == "Device"


def _selection_key(p: Parameter) -> str:
    facts = "{0}.dtype, {0}.device, {0}.ndim"
    if p.type.name == "Device":
        return p.name
    if p.type.element is not None:
        return f"*[({facts.format('_op_each')}) for _op_each in _op_tensors_in(({p.name},))], None"
    if p.type.optional:
        return f"None if {p.name} is None else ({facts.format(p.name)})"
    return facts.format(p.name)


def _convert(lists: Iterable[Parameter]) -> list[str]:
    return [
        f"{p.name} = None if {p.name} is None else _op_{p.type.container.__name__}({p.name})"
        for p in lists
    ]


def _declared(schema: Schema) -> str:
    parts = []
    for p in schema.parameters:
        if p.keyword_only and "*" not in parts:
            parts.append("*")
        parts.append(p.name if p.default is EMPTY else f"{p.name}=_op_default_{p.name}")
    return ", ".join(parts)


def _passed(schema: Schema) -> str:
    return ", ".join(f"{p.name}={p.name}" if p.keyword_only else p.name for p in schema.parameters)


def _named(schema: Schema) -> str:
    return "{" + ", ".join(f"{p.name!r}: {p.name}" for p in schema.parameters) + "}"


def _values(parameters: Iterable[Parameter]) -> str:
    return "(" + "".join(f"{p.name}, " for p in parameters) + ")"


def _indent(lines: list[str], levels: int = 1) -> list[str]:
    return ["    " * levels + line for line in lines]
