"""Give each op its kernel for the CUDA key."""

import functools
import sys
from collections.abc import Iterable

import torch

from opstrata.emulator._torch.binding import BODY_KEY, native

# Importing a file of rules adds them to the table.
from opstrata.emulator._torch.ops import (  # noqa: F401
    dtypes,
    integers,
    layers,
    libraries,
    linear_algebra,
    normalization,
    numerics,
    placement,
    products,
    scaled_products,
    spectra,
    synced_norm,
)
from opstrata.emulator._torch.ops.attention import efficient, flash  # noqa: F401
from opstrata.emulator._torch.ops.rules import EVERY_DTYPE, RULES, Kernel, Rule

# Each key of a kind of tensor that is not emulated, and the CPU's key for that kind.
_OTHER_KINDS = {
    "SparseCUDA": "SparseCPU",
    "SparseCsrCUDA": "SparseCsrCPU",
    "QuantizedCUDA": "QuantizedCPU",
    "NestedTensorCUDA": "NestedTensorCPU",
}
_COMPOSITES = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")

_handles: dict[tuple[str, str], int | None] = {}  # By op and key.


def register_kernels() -> None:
    """For each op that has none of the emulator's yet. One in Python is the user's, and stays."""
    on_cpu, on_cuda = _ops_with("CPU"), _ops_with("CUDA")
    for name in on_cuda | _of_aten(on_cpu) | RULES.keys() | _ops_with_no_dense_kernel():
        if (name, "CUDA") in _handles or _has_users_kernel(name):
            continue
        rule = RULES.get(name) or Rule()
        if kernel := _kernel_for(name, rule, name in on_cpu, name in on_cuda):
            _register(name, "CUDA", kernel, rule)
    for key, cpu_key in _OTHER_KINDS.items():
        for name in _of_aten(_ops_with(key) | _ops_with(cpu_key)):
            if (name, key) not in _handles:
                _register(name, key, "unsupported", Rule())


def unregister_kernels() -> None:
    while _handles:
        native().unregister_kernel(_handles.popitem()[1])


def _kernel_for(name: str, rule: Rule, is_on_cpu: bool, is_on_cuda: bool) -> Kernel | None:
    """None leaves a composite to call other ops."""
    if rule.kernel is not None:
        return rule.kernel
    if is_on_cpu or rule.body is not None:
        return "host"
    if not torch._C._dispatch_has_kernel(name):  # Only TorchScript has it.
        return None
    if not _has_kernel(name, *_COMPOSITES, "CompositeImplicitAutograd"):
        return "unsupported"
    if rule.refused or rule.widened:
        return "host" if _has_kernel(name, *_COMPOSITES) else None
    return "direct" if is_on_cuda else None


def _register(name: str, key: str, kernel: Kernel, rule: Rule) -> None:
    if rule.body is not None:
        _register_body(name)
    qualified, _, overload = name.partition(".")
    spelt = map(_spelt, (rule.refused, rule.widened, rule.with_body))
    words = qualified, overload, key, kernel, " ".join(rule.traits), *spelt
    _handles[name, key] = native().register_kernel(*(word.encode() for word in words))


@functools.cache
def _register_body(name: str) -> torch.library.Library:
    namespace, _, op = name.partition("::")
    library = torch.library.Library(namespace, "IMPL")
    library.impl(op, RULES[name].body, BODY_KEY)
    return library  # The cache keeps it, and with it the registration.


def _spelt(members: set[torch.dtype]) -> str:
    if len(members) == len(EVERY_DTYPE):
        return "all"
    return " ".join(str(dtype).removeprefix("torch.") for dtype in members)


def _ops_with(key: str) -> set[str]:
    return set(torch._C._dispatch_get_registrations_for_dispatch_key(key))


def _of_aten(names: Iterable[str]) -> set[str]:
    return {name for name in names if name.startswith("aten::")}


@functools.cache
def _ops_with_no_dense_kernel() -> set[str]:
    """On torch's CPU build, those that exist only for CUDA are among them."""
    composites = map(_ops_with, (*_COMPOSITES, "CompositeImplicitAutograd"))
    return _of_aten(torch._C._dispatch_get_all_op_names()).difference(*composites)


def _has_kernel(name: str, *keys: str) -> bool:
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys)


def _has_users_kernel(name: str) -> bool:
    """The dispatcher does not say what language a kernel is in. torch has some in Python too."""
    namespace, _, op = name.partition("::")
    if f"{namespace}/{op}/CUDA" not in torch.library._impls:
        return False
    registry = sys.modules.get("torch._native.registry")
    if (namespace, op, "CUDA") in getattr(registry, "_override_libs", ()):
        return False
    torchs_own = getattr(registry, "_aten_override_libs", ())  # Its name up to torch 2.14.
    return namespace != "aten" or (op, "CUDA") not in torchs_own
