"""Write the two functions through which an op is called.

`kernel` is what torch's dispatcher runs. `call` is what users hold: it skips the dispatcher when
that would do nothing but run `kernel`. Both have the op's own parameters, because `*args`, a loop
over the arguments or one more frame would each cost a tenth of the whole call.

`inspect.getsource(op.__code__)` shows an op's `call`. For `def clear(x: Tensor, value: float) ->
None`, which mutates `x`, under `register_custom_op`, it is:

    def call(x, value):
        if _op_is_dynamo():
            if _op_floats_change() and _op_can_pass_as_tensors((x, value, )):
                return _op_pass_as_tensors((x, value, ))
            return _op_getattr(_op_namespace, 'clear').default(x, value)
        if (
            _op_type(value) is _op_float
            and not (_op_function_mode() or _op_profiler._is_profiler_enabled)
        ):
            _op_routes = _op_use_block().routes
            _op_guard, _op_no_grads, _op_run, _op_plan = _op_routes.first
            if not _op_guard(x):
                for _op_guard, _op_no_grads, _op_run, _op_plan in _op_routes.recent:
                    if _op_guard(x):
                        break
                else:
                    _op_guard, _op_no_grads, _op_run, _op_plan = _op_routes.find(
                        (x, ), {'x': x, 'value': value}
                    )
            if _op_no_grads or (_op_guard is not None and not _op_grad()):
                _op_bump((x, ))
                _op_out = _op_run(x, value)
                if _op_out is None:
                    return None
                return _op_settle(_op_out, (x, ))
        if _op_type(value) is _op_int and -2**62 <= value < 2**62:
            return _op_call(x, _op_float(value))
        return _op_overload(x, value)
"""

import linecache
import re
import string
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import torch

from opstrata.core import _autograd, _results, _torch
from opstrata.core._schema import EMPTY, Parameter
from opstrata.core._spec import Function, Spec
from opstrata.core._types import Type

# `${_}` is a prefix that none of the op's parameters has, as a rule `_op_`. A placeholder that has
# a line to itself stands for any number of lines.
_CALL = """
def call($parameters):
    if ${_}is_dynamo():
        $inline_if_asked
        $define_if_deferred
        $pass_changing_floats
        return ${_}getattr(${_}namespace, $packet).$overload($arguments)
    $shortcut
    $convert_ints
    $inline_if_asked
    $define_if_deferred
    return ${_}$dispatch($arguments)
"""
_SHORTCUT = """
if (
    $is_plain_call
):
    ${_}routes = ${_}use_block().routes
    $route = ${_}routes.first
    if not ${_}guard($guarded):
        for $route in ${_}routes.recent:
            if ${_}guard($guarded):
                break
        else:
            $route = ${_}routes.find(
                ($guarded, ), $by_name
            )
    if ${_}no_grads or (${_}guard is not None and not ${_}grad()):
        $convert_lists
        $run
"""
_SELECTING_KERNEL = """
def kernel($parameters):
    $require_tensors
    $convert_tuples
    ${_}routes = ${_}use_block().routes
    ${_}key = ($selection_key)
    ${_}plan = ${_}routes.plans.get(${_}key) or ${_}routes.add_plan(${_}key, $by_name)
    ${_}run = ${_}plan.only
    $run
"""
_OPAQUE_KERNEL = """
def kernel($parameters):
    $convert_tuples
    $refuse_gradient
    ${_}run = ${_}body
    $run
"""
# The lines that `call` and `kernel` share, so that the two cannot disagree.
_RUN = """
$select
$bump_versions
${_}out = ${_}run($arguments)
$return_if_settled
return ${_}settle(${_}out, $tensors)
"""
_SELECT = """
if ${_}run is None:
    $split_by_tokens
    if ${_}run is None:
        for ${_}accepts, ${_}run in ${_}plan.steps:
            if ${_}accepts is None or ${_}accepts($arguments):
                break
"""
_SPLIT_BY_TOKENS = """
if ${_}plan.limit is not None:
    ${_}run = ${_}plan.up_to_limit if ${_}rows($first) <= ${_}plan.limit else ${_}plan.above_limit
"""
_RETURN_IF_NEW = """
try:
    if (
        $results_are_new
    ):
        return ${_}out
except ${_}RuntimeError:  # It has no storage to ask about.
    pass
"""
_INLINE_IF_ASKED = """
if ${_}inlining.on and ${_}is_compiling():
    return ${_}inline($arguments)
"""
_PASS_CHANGING_FLOATS = """
if ${_}floats_change() and ${_}can_pass_as_tensors($values):
    return ${_}pass_as_tensors($values)
"""
_REFUSE_GRADIENT = """
if ${_}grad() and ${_}needs_grad($tensors):
    return ${_}without_backward($arguments)
"""

# The dispatcher converts any other value, so only these may take the shortcut.
_IS_SMALL_INT = "${_}type($value) is ${_}int and -2**62 <= $value < 2**62"
_IS_EXACT = {
    "bool": "${_}type($value) is ${_}bool",
    "SymInt": _IS_SMALL_INT,
    "float": "${_}type($value) is ${_}float",
    "Scalar": "(${_}type($value) is ${_}float or " + _IS_SMALL_INT + ")",
    "str": "${_}type($value) is ${_}str",
    "ScalarType": "${_}type($value) is ${_}dtype",
    "Device": "${_}type($value) is ${_}device",
}

# What every op's functions refer to. A parameter may hide any builtin, so those are here too.
_COMMON_NAMES: dict[str, Any] = {
    **{each.__name__: each for each in (bool, int, float, str, list, tuple)},
    **{each.__name__: each for each in (type, len, all, getattr, RuntimeError)},
    "Size": torch.Size,
    "Tensor": torch.Tensor,
    "dtype": torch.dtype,
    "device": torch.device,
    "is_dynamo": torch.compiler.is_dynamo_compiling,
    "is_compiling": torch.compiler.is_compiling,
    "grad": torch.is_grad_enabled,
    "needs_grad": _autograd.needs_grad,
    "tensors_in": lambda values: list(_results.tensors_in(values)),
    "function_mode": _torch.function_mode_active,
    "profiler": _torch.profiler,
    "forward_ad": _torch.forward_ad,
    "rows": _torch.leading_size,
    "bump": _torch.bump_versions,
    "is_apart": _results.is_apart,
    "storage": _torch.storage_address,
    "users": _torch.storage_users,
}


class GeneratedFunctions:
    """An op's `call` and `kernel`, and the global names that they read.

    The two function objects stay the same for good, so whoever holds one follows a reload.
    """

    call: Function
    kernel: Function

    def __init__(self, op_name: str) -> None:
        self._op_name = op_name
        self._names = dict(_COMMON_NAMES)
        self._globals: dict[str, Any] = {}
        self._prefix = "_op_"

    def set(self, **names: Any) -> None:
        """Give values to names of the templates."""
        self._names.update(names)
        self._globals.update({self._prefix + name: value for name, value in names.items()})

    def write(self, spec: Spec, *, is_deferred: bool) -> None:
        """Write both functions for this spec, in place if they exist."""
        parameters = spec.schema.parameters
        while any(parameter.name.startswith(self._prefix) for parameter in parameters):
            self._prefix += "_"
        self.set(**self._names | {f"default_{p.name}": p.default for p in parameters})
        writer = _Writer(self._op_name, spec, self._prefix)
        self._define("call", writer.call(is_deferred=is_deferred))
        self._define("kernel", writer.kernel())
        self.set(call=self.call)

    def _define(self, name: str, source: str) -> None:
        filename = f"<opstrata {self._op_name} {name}>"
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
        exec(compile(source, filename, "exec"), self._globals)
        new = self._globals.pop(name)
        held = vars(self).setdefault(name, new)
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            setattr(held, part, getattr(new, part))
        _torch.forget_parameters(held)


class _Writer:
    """Fills in the templates for one op."""

    def __init__(self, op_name: str, spec: Spec, prefix: str) -> None:
        self._op_name, self._spec, self._schema, self._prefix = op_name, spec, spec.schema, prefix
        parameters = spec.schema.parameters
        self._everywhere = {
            "_": prefix,
            "parameters": self._declared(),
            "arguments": _passed(parameters, lambda parameter: parameter.name),
            "by_name": "{" + ", ".join(f"{p.name!r}: {p.name}" for p in parameters) + "}",
            "values": _tuple_of(parameters),
            "tensors": _tuple_of(spec.schema.tensors),
        }

    def call(self, *, is_deferred: bool) -> str:
        packet, _, overload = self._op_name.partition("::")[2].partition(".")
        spec, has_shortcut = self._spec, self._has_shortcut()
        passes_floats = bool(self._schema.floats) and not spec.is_internal
        source = self._fill(
            _CALL,
            inline_if_asked=self._fill(_INLINE_IF_ASKED) if spec.selects else "",
            define_if_deferred=self._fill("${_}define()") if is_deferred else "",
            pass_changing_floats=self._fill(_PASS_CHANGING_FLOATS) if passes_floats else "",
            packet=repr(packet),
            overload=overload or "default",
            shortcut=self._shortcut() if has_shortcut else "",
            convert_ints=self._convert_ints() if has_shortcut else "",
            dispatch="dispatch" if spec.selects else "overload",
        )
        return source + "\n"

    def kernel(self) -> str:
        schema = self._schema
        convert_tuples = self._convert(p for p in schema.parameters if p.type.container is not list)
        if self._spec.selects:
            source = self._fill(
                _SELECTING_KERNEL,
                require_tensors=self._require_tensors(),
                convert_tuples=convert_tuples,
                selection_key="".join(f"{part}, " for part in self._selection_key()),
                run=self._run(),
            )
        else:
            has_gradient = bool(schema.tensors and (schema.mutated or schema.results))
            source = self._fill(
                _OPAQUE_KERNEL,
                convert_tuples=convert_tuples,
                refuse_gradient=self._fill(_REFUSE_GRADIENT) if has_gradient else "",
                run=self._run(),
            )
        return source + "\n"

    def _fill(self, template: str, **parts: str) -> str:
        lines = []
        for line in template.strip("\n").splitlines():
            alone = re.fullmatch(r"( *)\$(\w+)", line)
            if alone is None:
                lines.append(string.Template(line).substitute(self._everywhere, **parts))
            elif parts[alone[2]]:
                lines.append(textwrap.indent(parts[alone[2]], alone[1]))
        return "\n".join(lines)

    def _has_shortcut(self) -> bool:
        schema = self._schema
        if not _torch.SHORTCUT_AVAILABLE or not schema.tensors:
            return False
        if schema.returns_tuple and len(schema.results) == 1:
            return False
        returns_tensors = all(result.name == "Tensor" for result in schema.results)
        return returns_tensors and None not in self._exactness_tests()

    def _shortcut(self) -> str:
        tests = [test for test in self._exactness_tests() if test is not None]
        tests.append(self._fill("not (${_}function_mode() or ${_}profiler._is_profiler_enabled)"))
        if self._spec.selects:
            tests.append(self._fill("${_}forward_ad._current_level < 0"))
        guarded = []
        for index, parameter in enumerate(self._schema.tensors):
            name = parameter.name
            if parameter.type.optional:
                name = f"{self._prefix}absent[{index}] if {name} is None else {name}"
            guarded.append(name)
        lists = [p for p in self._schema.parameters if p.type.element is not None]
        return self._fill(
            _SHORTCUT,
            is_plain_call="\nand ".join(tests),
            route=self._fill("${_}guard, ${_}no_grads, ${_}run, ${_}plan"),
            guarded=", ".join(guarded),
            convert_lists=self._convert(lists),
            run=self._run(),
        )

    def _run(self) -> str:
        schema = self._schema
        select = bump_versions = split_by_tokens = ""
        if self._spec.selects:
            if schema.tensors:
                split_by_tokens = self._fill(_SPLIT_BY_TOKENS, first=schema.tensors[0].name)
            select = self._fill(_SELECT, split_by_tokens=split_by_tokens)
        # A kernel that writes through pointers leaves version counters, and so autograd, unaware.
        if mutated := [parameter for parameter in schema.tensors if parameter.mutated]:
            written = _tuple_of(mutated)
            if any(parameter.type != Type("Tensor") for parameter in mutated):
                written = f"{self._prefix}tensors_in({written})"
            bump_versions = f"{self._prefix}bump({written})"
        return self._fill(
            _RUN,
            select=select,
            bump_versions=bump_versions,
            return_if_settled=self._return_if_settled(),
        )

    def _return_if_settled(self) -> str:
        """Cheap tests that spare the usual, well-behaved result a call of `settle`."""
        schema, prefix = self._schema, self._prefix
        if not schema.results:
            return self._fill("if ${_}out is None:\n    return None")
        types = (*schema.results, *(parameter.type for parameter in schema.tensors))
        if any(each.name != "Tensor" for each in types):
            return ""
        results, tests = [f"{prefix}out"], []
        if schema.returns_tuple:
            results = [f"{prefix}out[{index}]" for index in range(len(schema.results))]
            is_whole = "${_}type(${_}out) is ${_}tuple and ${_}len(${_}out) == $count"
            tests.append(self._fill(is_whole, count=str(len(results))))
        for index, result in enumerate(results):
            others = [parameter.name for parameter in schema.tensors] + results[:index]
            tests.append(f"{prefix}type({result}) is {prefix}Tensor")
            tests += [f"{result} is not {other}" for other in others]
            if others:  # The one user of its storage can be no view, which is quick to see.
                is_alone = f"{prefix}users({prefix}storage({result})) == 1"
                tests.append(f"({is_alone} or {prefix}is_apart({result}, {', '.join(others)}))")
            if self._spec.contiguous:
                tests.append(f"{result}.is_contiguous()")
        return self._fill(_RETURN_IF_NEW, results_are_new="\nand ".join(tests))

    def _exactness_tests(self) -> list[str | None]:
        """For each argument that no guard covers, a test that it needs no converting."""
        others = [p for p in self._schema.parameters if p.type.name != "Tensor"]
        return [self._is_exact(parameter.name, parameter.type) for parameter in others]

    def _is_exact(self, value: str, type_: Type) -> str | None:
        """None for a type that has no such test."""
        if type_.element is None:
            if type_.name not in _IS_EXACT:
                return None
            test = self._fill(_IS_EXACT[type_.name], value=value)
        else:
            member = self._is_exact(f"{self._prefix}each", type_.element)
            if member is None or type_.element.element is not None:
                return None
            test = self._fill(
                "${_}type($value) in (${_}list, ${_}tuple, ${_}Size)"
                " and ${_}all($member for ${_}each in $value)",
                value=value,
                member=member,
            )
        return f"({value} is None or {test})" if type_.optional else test

    def _convert_ints(self) -> str:
        """An int for a float, as in `temperature=1`, is converted so that it finds the shortcut."""
        lines = []
        for given in self._schema.floats:
            converted = {given.name: f"{self._prefix}float({given.name})"}
            arguments = _passed(self._schema.parameters, lambda p: converted.get(p.name, p.name))  # noqa: B023
            lines.append(f"if {self._fill(_IS_SMALL_INT, value=given.name)}:")
            lines.append(f"    return {self._prefix}call({arguments})")
        return "\n".join(lines)

    def _convert(self, lists: Iterable[Parameter]) -> str:
        """Give the body each list in the container that its annotation names."""
        line = "$name = None if $name is None else ${_}$container($name)"
        return "\n".join(
            self._fill(line, name=p.name, container=p.type.container.__name__) for p in lists
        )

    def _require_tensors(self) -> str:
        tests = [f"{parameter.name} is None" for parameter in self._schema.required_tensors]
        if not tests:
            return ""
        return self._fill("if $tests:\n    ${_}require_tensors($by_name)", tests=" or ".join(tests))

    def _selection_key(self) -> list[str]:
        """The facts that decide a plan: each tensor's dtype, device and rank, and each device."""
        facts, parts = "{0}.dtype, {0}.device, {0}.ndim", []
        for parameter in self._schema.parameters:
            name, type_, each = parameter.name, parameter.type, f"{self._prefix}each"
            if type_.name == "Device":
                parts.append(name)
            elif not type_.holds_tensors:
                continue
            elif type_.element is not None:
                members = f"{self._prefix}tensors_in(({name},))"
                parts.append(f"*[({facts.format(each)}) for {each} in {members}], None")
            elif type_.optional:
                parts.append(f"None if {name} is None else ({facts.format(name)})")
            else:
                parts.append(facts.format(name))
        return parts

    def _declared(self) -> str:
        parts = []
        for parameter in self._schema.parameters:
            if parameter.keyword_only and "*" not in parts:
                parts.append("*")
            if parameter.default is EMPTY:
                parts.append(parameter.name)
            else:
                parts.append(f"{parameter.name}={self._prefix}default_{parameter.name}")
        return ", ".join(parts)


def _passed(parameters: Iterable[Parameter], value_of: Callable[[Parameter], str]) -> str:
    return ", ".join(
        f"{parameter.name}={value_of(parameter)}" if parameter.keyword_only else value_of(parameter)
        for parameter in parameters
    )


def _tuple_of(parameters: Iterable[Parameter]) -> str:
    return "(" + "".join(f"{parameter.name}, " for parameter in parameters) + ")"
