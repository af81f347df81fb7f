"""Write the function that skips torch's dispatcher when that would do nothing but `Caller.run`.

It has the op's own parameters, because `*args`, a loop over the arguments or one more frame would
each cost a tenth of the whole call. Any other call it hands on. After an op's first call,
`inspect.getsource(op.__code__)` shows what was written.
"""

import functools
import re
import string
import textwrap
from collections.abc import Iterable
from typing import Any

import torch

from opstrata.core._calling.caller import Caller
from opstrata.core._schema import results
from opstrata.core._schema.schema import EMPTY, Function, Parameter, Schema
from opstrata.core._schema.types import Type
from opstrata.core._torch import dispatch

# `${_}` is a prefix that none of the op's parameters has, as a rule `_op_`. A placeholder that has
# a line to itself stands for any number of lines.
_CALL = """
def call($parameters):
    if ${_}is_dynamo():
        return ${_}trace($arguments)
    $shortcut
    return ${_}hand_on($arguments)
"""
_SHORTCUT = """
if (
    not (${_}function_mode() or ${_}dispatch_modes() or ${_}profiler._is_profiler_enabled)
    $is_plain_call
):
    ${_}guard, ${_}no_grads, ${_}run, ${_}plan = ${_}use_block().routes.first
    if not ${_}guard($guarded):
        for ${_}guard, ${_}no_grads, ${_}run, ${_}plan in ${_}use_block().routes.recent:
            if ${_}guard($guarded):
                break
        else:
            ${_}route = ${_}use_block().routes.find(($guarded, ), $by_name)
            ${_}guard, ${_}no_grads, ${_}run, ${_}plan = ${_}route
    if ${_}no_grads or (${_}guard is not None and not ${_}grad()):
        $convert_lists
        if ${_}run is None:
            for ${_}accepts, ${_}run in ${_}plan:
                if ${_}accepts is None or ${_}accepts($arguments):
                    break
        $bump_versions
        ${_}out = ${_}run($arguments)
        try:
            if (
                $is_settled
            ):
                return ${_}out
        except ${_}RuntimeError:  # It has no storage to ask about.
            pass
        return ${_}settle(${_}out, $tensors)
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
# But an int for a float, as in `temperature=1`, is usual, and is converted. (The list is true.)
_IS_OR_BECOMES_FLOAT = (
    "(${_}type($value) is ${_}float or " + _IS_SMALL_INT + " and [$value := ${_}float($value)])"
)
_IS_EXACT_LIST = (
    "${_}type($value) in (${_}list, ${_}tuple, ${_}Size)"
    " and ${_}all($member for ${_}each in $value)"
)

# What every op's function refers to. A parameter may hide any builtin, so those are here too.
_COMMON_NAMES: dict[str, Any] = {
    **{each.__name__: each for each in (bool, int, float, str, list, tuple)},
    **{each.__name__: each for each in (type, len, all, RuntimeError)},
    **{each.__name__: each for each in (torch.Size, torch.Tensor, torch.dtype, torch.device)},
    "is_dynamo": torch.compiler.is_dynamo_compiling,
    "grad": torch.is_grad_enabled,
    "tensors_in": results.tensors_in,
    "is_apart": results.is_apart,
    "function_mode": dispatch.function_mode_active,
    "dispatch_modes": dispatch.dispatch_modes,
    "profiler": dispatch.profiler,
    "forward_ad": dispatch.forward_ad,
    "bump": dispatch.bump_versions,
    "storage": dispatch.storage_address,
    "users": dispatch.storage_users,
}


def has_shortcut(schema: Schema) -> bool:
    """Whether the op takes tensors and plain values, and returns only tensors."""
    if not dispatch.SHORTCUT_AVAILABLE or not schema.tensors:
        return False
    if schema.returns_tuple and len(schema.results) == 1:
        return False
    if any(result.name != "Tensor" for result in schema.results):
        return False
    types = (each.type for each in schema.parameters if each.type.name != "Tensor")
    return all(each.own_class or (each.element or each).name in _IS_EXACT for each in types)


def write_call(caller: Caller, hand_on: Function) -> tuple[str, dict[str, Any]]:
    """The function's source and its globals. `hand_on` takes each call that it does not serve."""
    spec, writer = caller.spec, _Writer(caller)
    names = _COMMON_NAMES | {
        "trace": caller.trace,
        "hand_on": hand_on,
        "use_block": caller.use_blocks.current,
        "settle": functools.partial(results.settle, caller.name, spec),
        "absent": caller.absent,
    }
    for each in spec.schema.parameters:
        names |= {f"default_{each.name}": each.default, f"class_{each.name}": each.type.own_class}
    return writer.call(), {writer.prefix + name: value for name, value in names.items()}


class _Writer:
    """Fills in the templates for one op."""

    def __init__(self, caller: Caller) -> None:
        self._spec, self._schema, self.prefix = caller.spec, caller.spec.schema, "_op_"
        while any(each.name.startswith(self.prefix) for each in self._schema.parameters):
            self.prefix += "_"

    def call(self) -> str:
        shortcut = self._shortcut() if has_shortcut(self._schema) else ""
        parts = {"parameters": self._declared(), "arguments": self._passed()}
        return self._fill(_CALL, shortcut=shortcut, **parts) + "\n"

    def _fill(self, template: str, **parts: str) -> str:
        lines = []
        for line in template.strip("\n").splitlines():
            alone = re.fullmatch(r"( *)\$(\w+)", line)
            if alone is None:
                lines.append(string.Template(line).substitute(parts, _=self.prefix))
            elif parts[alone[2]]:
                lines.append(textwrap.indent(parts[alone[2]], alone[1]))
        return "\n".join(lines)

    def _shortcut(self) -> str:
        schema, prefix = self._schema, self.prefix
        others = [each for each in schema.parameters if each.type.name != "Tensor"]
        tests = [self._is_exact(each.name, each.type) for each in others]
        if self._spec.selects:
            tests.append(f"{prefix}forward_ad._current_level < 0")
        guarded = []
        for each in schema.tensors:
            stand_in = f"{prefix}absent[{each.name!r}] if {each.name} is None else "
            guarded.append(stand_in + each.name if each.type.optional else each.name)
        named = [f"{each.name!r}: {each.name}" for each in schema.parameters]
        return self._fill(
            _SHORTCUT,
            is_plain_call="\n".join(f"and {test}" for test in tests),
            guarded=", ".join(guarded),
            by_name="{" + ", ".join(named) + "}",
            convert_lists="\n".join(map(self._convert_list, schema.lists)),
            bump_versions=self._bump_versions(),
            arguments=self._passed(),
            is_settled="\nand ".join(self._settled_tests()),
            tensors=_tuple_of(schema.tensors),
        )

    def _is_exact(self, value: str, type_: Type) -> str:
        """A test that the dispatcher would pass this value on as it is."""
        if type_.own_class:
            test = f"{self.prefix}type({value}) is {self.prefix}class_{value}"
        elif type_.name == "float" and not value.startswith(self.prefix):
            test = self._fill(_IS_OR_BECOMES_FLOAT, value=value)
        elif type_.element is None:
            test = self._fill(_IS_EXACT[type_.name], value=value)
        else:
            member = self._is_exact(f"{self.prefix}each", type_.element)
            test = self._fill(_IS_EXACT_LIST, value=value, member=member)
        return f"({value} is None or {test})" if type_.optional else test

    def _bump_versions(self) -> str:
        mutated = [each for each in self._schema.tensors if each.mutated]
        if any(each.type.optional for each in mutated):
            return f"{self.prefix}bump({self.prefix}tensors_in({_tuple_of(mutated)}))"
        return f"{self.prefix}bump({_tuple_of(mutated)})" if mutated else ""

    def _settled_tests(self) -> list[str]:
        """Cheap tests that spare the usual, well-behaved result a call of `settle`."""
        schema, prefix = self._schema, self.prefix
        if not schema.results:
            return [f"{prefix}out is None"]
        members, tests = [f"{prefix}out"], []
        if schema.returns_tuple:
            members = [f"{prefix}out[{index}]" for index in range(len(schema.results))]
            tests.append(f"{prefix}type({prefix}out) is {prefix}tuple")
            tests.append(f"{prefix}len({prefix}out) == {len(members)}")
        for index, member in enumerate(members):
            others = [each.name for each in schema.tensors] + members[:index]
            tests.append(f"{prefix}type({member}) is {prefix}Tensor")
            tests += [f"{member} is not {other}" for other in others]
            # The one user of its storage can be no view, which is quick to see.
            is_alone = f"{prefix}users({prefix}storage({member})) == 1"
            tests.append(f"({is_alone} or {prefix}is_apart({member}, {', '.join(others)}))")
            if self._spec.contiguous:
                tests.append(f"{member}.is_contiguous()")
        return tests

    def _convert_list(self, parameter: Parameter) -> str:
        """The body gets each list in the container that its annotation names."""
        name, container = parameter.name, parameter.type.container.__name__
        return f"{name} = None if {name} is None else {self.prefix}{container}({name})"

    def _declared(self) -> str:
        parts = []
        for each in self._schema.parameters:
            if each.keyword_only and "*" not in parts:
                parts.append("*")
            default = "" if each.default is EMPTY else f"={self.prefix}default_{each.name}"
            parts.append(each.name + default)
        return ", ".join(parts)

    def _passed(self) -> str:
        parameters = self._schema.parameters
        return ", ".join(f"{p.name}={p.name}" if p.keyword_only else p.name for p in parameters)


def _tuple_of(parameters: Iterable[Parameter]) -> str:
    return "(" + "".join(f"{parameter.name}, " for parameter in parameters) + ")"
