"""Measure how far torch's ops on an emulated H100 follow CUDA's rules.

torch's own test database, op_db, says which dtypes each op has on CUDA and on the CPU, and makes
sample inputs. An op must run in the dtypes that CUDA has, give the CPU's values where both have the
dtype, and be refused in those that only the CPU has.

    python scripts/op_db.py [--samples N] [--backward] [--rounding] [OP ...]
"""

import argparse
import itertools
import random
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from opstrata.emulator import Unsupported, emulate

LEAST_RUN, LEAST_REFUSED = 0.99, 0.90
HALVES = (torch.float16, torch.bfloat16)
# The CPU rounds half precision on the way, so there only a gross difference is a wrong value.
TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1, torch.complex32: 2e-2}

# Their results are memory that nothing has written, or depend on memory beyond the sample.
UNDEFINED = {
    "as_strided.partial_views",
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "resize_",
    "resize_as_",
}
# Their other results are statistics, whose dtypes and shapes are not the CPU's on CUDA either.
ONLY_FIRST_RESULT = {
    "_batch_norm_with_update",
    "_native_batch_norm_legit",
    "native_batch_norm",
    "native_layer_norm",
}


@dataclass
class Findings:
    """How many pairs of an op and a dtype were tried, and what went wrong with which."""

    on_cuda: int = 0
    only_on_cpu: int = 0
    not_run: dict[str, str] = field(default_factory=dict)
    not_refused: dict[str, str] = field(default_factory=dict)
    wrong: dict[str, str] = field(default_factory=dict)
    no_backward: dict[str, str] = field(default_factory=dict)
    rounded_twice: dict[str, str] = field(default_factory=dict)


def samples_of(op: Any, dtype: torch.dtype, count: int, requires_grad: bool = False) -> list[Any]:
    """Spread over the op's first samples, since the very first are often empty or scalar."""
    torch.manual_seed(0)
    random.seed(0)
    made = op.sample_inputs_func(op, "cuda", dtype, requires_grad)
    first = list(itertools.islice(made, 3 * count))
    return first[:: -max(len(first) // count, 1)][:count]


def call(op: Any, sample: Any) -> Any:
    return op(sample.input, *sample.args, **sample.kwargs)


def moved(sample: Any, device: str, dtypes: dict[torch.dtype, torch.dtype]) -> Any:
    """A copy of the sample on that device, with each dtype among `dtypes` exchanged."""

    def move(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return dtypes.get(value, value)
        to = device if value.is_cuda else value.device
        return value.detach().to(to, dtypes.get(value.dtype, value.dtype), copy=True)

    copy = sample.transform(move)
    if "device" in copy.kwargs:
        copy.kwargs["device"] = device
    return copy


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:150]}"


def is_deterministic(op: Any, sample: Any) -> bool:
    """By whether it drew random numbers. op_db's wrappers put the generator's state back."""
    is_seeded = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    is_marked = getattr(op, "has_nondeterministic_output", False)
    if op.full_name in UNDEFINED or is_marked or is_seeded:
        return False
    before = torch.cuda.get_rng_state()
    call(op, sample)
    return torch.equal(before, torch.cuda.get_rng_state())


def comparable(results: Any) -> Any:
    """On the CPU, and with no dtype that is too narrow to compare with a tolerance."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point() and tensor.itemsize == 1:  # cuBLAS saturates fp8.
            wide, most = tensor.cpu().double(), torch.finfo(tensor.dtype).max
            return wide.abs().nan_to_num(most, most).copysign(wide)
        if tensor.is_floating_point():
            return tensor.cpu().double()
        return tensor.to("cpu", torch.complex128) if tensor.is_complex() else tensor.cpu()

    return tree_map_only(torch.Tensor, convert, results)


def difference(op: Any, got: Any, expected: Any, dtype: torch.dtype) -> str | None:
    if op.name in ONLY_FIRST_RESULT:
        got, expected = got[0], expected[0]
    tolerance = TOLERANCES.get(dtype, 1e-4)
    try:
        torch.testing.assert_close(
            comparable(got), comparable(expected), rtol=tolerance, atol=tolerance, equal_nan=True
        )
    except AssertionError as error:
        return " ".join(str(error).split())[:150]
    return None


def dtypes_of(results: Any) -> list[torch.dtype]:
    return [each.dtype for each in tree_leaves(results) if isinstance(each, torch.Tensor)]


def difference_from_cpu(op: Any, sample: Any, dtype: torch.dtype) -> str | None:
    """Raises if the op does not run on the GPU."""
    if dtype not in op.supported_dtypes("cpu"):
        call(op, sample)
        return None
    spare = moved(sample, "cuda", {})
    got = call(op, sample)
    try:
        expected = call(op, moved(spare, "cpu", {}))
    except Exception:  # CUDA takes more, such as an integer division by zero.
        return None
    if op.name not in ONLY_FIRST_RESULT and dtypes_of(got) != dtypes_of(expected):
        return f"gives {dtypes_of(got)}, and not {dtypes_of(expected)}"
    found = difference(op, got, expected, dtype)
    if found and dtype in HALVES:  # It may be the CPU that is off.
        found = difference(op, got, call(op, moved(spare, "cpu", {dtype: torch.float32})), dtype)
    return found if found and is_deterministic(op, spare) else None


def outcome_of_refusal(op: Any, dtype: torch.dtype, count: int) -> str | None:
    """None if some sample is refused, which is what op_db means by a dtype that an op lacks."""
    try:
        for sample in samples_of(op, dtype, count):
            call(op, sample)
    except Unsupported as error:
        return describe(error)
    except Exception:
        return None
    return "runs"


def run_backward(op: Any, dtype: torch.dtype, count: int) -> None:
    for sample in samples_of(op, dtype, count, requires_grad=True):
        results = tree_leaves(sample.output_process_fn_grad(call(op, sample)))
        results = [each for each in results if getattr(each, "requires_grad", False)]
        if results:
            torch.autograd.backward(results, [torch.ones_like(each) for each in results])


def share_rounded_twice(op: Any, dtype: torch.dtype, count: int) -> float:
    """Of the elements in half precision, those that differ from the rounded float32 result."""
    different, total = 0, 0
    for sample in samples_of(op, dtype, count):
        wide, spare = moved(sample, "cuda", {dtype: torch.float32}), moved(sample, "cuda", {})
        got = call(op, sample)
        if not is_deterministic(op, spare):
            return 0
        for narrow, exact in zip(tree_leaves(got), tree_leaves(call(op, wide)), strict=True):
            if isinstance(narrow, torch.Tensor) and narrow.dtype == dtype:
                same = torch.isclose(narrow, exact.to(narrow), rtol=0, atol=0, equal_nan=True)
                different, total = different + int((~same).sum()), total + same.numel()
    return different / max(total, 1)


def measure(op: Any, options: argparse.Namespace, findings: Findings) -> None:
    on_cuda = op.supported_dtypes("cuda")
    for dtype in sorted(on_cuda | op.supported_dtypes("cpu"), key=str):
        pair = f"{op.full_name} {str(dtype).removeprefix('torch.')}"
        if dtype not in on_cuda:
            findings.only_on_cpu += 1
            if outcome := outcome_of_refusal(op, dtype, 3 * options.samples):
                findings.not_refused[pair] = outcome
            continue
        findings.on_cuda += 1
        try:
            for sample in samples_of(op, dtype, options.samples):
                if found := difference_from_cpu(op, sample, dtype):
                    findings.wrong[pair] = found
        except Exception as error:
            findings.not_run[pair] = describe(error)
            continue
        if options.backward and dtype in op.supported_backward_dtypes("cuda"):
            try:
                run_backward(op, dtype, options.samples)
            except Exception as error:
                findings.no_backward[pair] = describe(error)
        if options.rounding and dtype in HALVES and torch.float32 in on_cuda:
            try:
                if (share := share_rounded_twice(op, dtype, options.samples)) > 0.02:
                    findings.rounded_twice[pair] = f"{share:.0%} of the elements"
            except Exception as error:
                findings.rounded_twice[pair] = describe(error)


def ops_named(names: list[str]) -> Iterator[Any]:
    # Its CUDA dtypes depend on the GPU that it finds when it is imported.
    from torch.testing._internal.common_methods_invocations import op_db

    return (op for op in op_db if not names or op.name in names or op.full_name in names)


def print_misses(title: str, misses: dict[str, str]) -> None:
    """One line for each op, with its dtypes and the first one's reason."""
    if misses:
        print(f"{title}:")
    for op, group in itertools.groupby(misses, key=lambda pair: pair.split()[0]):
        pairs = list(group)
        print(f"  {op} ({' '.join(pair.split()[1] for pair in pairs)}): {misses[pairs[0]]}")


def print_share(what: str, total: int, misses: dict[str, str]) -> float:
    share = 1 - len(misses) / max(total, 1)
    print(f"{what}: {total - len(misses)} of {total}, {share:.1%}")
    return share


def report(findings: Findings) -> bool:
    """Whether the limits are met."""
    print_misses("Not run, though CUDA has the dtype", findings.not_run)
    print_misses("Not refused, though only the CPU has the dtype", findings.not_refused)
    print_misses("Not the CPU's values", findings.wrong)
    print_misses("No backward", findings.no_backward)
    print_misses("Not the rounded float32 result", findings.rounded_twice)
    print(f"torch {torch.__version__}")
    runs = print_share("run where CUDA has the dtype", findings.on_cuda, findings.not_run)
    refused = print_share("refused where it has not", findings.only_on_cpu, findings.not_refused)
    print(f"wrong values: {len(findings.wrong)}")
    return runs >= LEAST_RUN and refused >= LEAST_REFUSED and not findings.wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ops", nargs="*", help="only these ops")
    parser.add_argument("--samples", type=int, default=3, help="for each op and dtype")
    parser.add_argument("--backward", action="store_true", help="also list backwards that fail")
    parser.add_argument(
        "--rounding", action="store_true", help="also list halves that are rounded on the way"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    findings = Findings()
    with emulate("h100"):
        for op in ops_named(options.ops):
            measure(op, options, findings)
    return 0 if report(findings) else 1


if __name__ == "__main__":
    sys.exit(main())
