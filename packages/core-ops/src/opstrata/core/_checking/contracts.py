"""Find the faults that only a real call can show."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from opstrata.core._checking.breaches import InputSnapshot, aliases, differences, wrong_strides
from opstrata.core._checking.observers import watching
from opstrata.core._registry.definition import Definition, watchers
from opstrata.core._schema.results import settle, tensors_in
from opstrata.core._torch.dispatch import shares_storage


class ContractError(RuntimeError):
    """An op did something that its registration rules out."""


def check_contracts() -> AbstractContextManager[None]:
    """Within the block, check each op call in the process.

    Each input is copied and compared, so expect a slow run. `OPSTRATA_CHECK=1` does the same for a
    whole program.

    Raises:
        ContractError: From the first call with an undeclared mutation, a result that aliases an
            input, or a fake that disagrees with the kernel.
    """
    return watching(_check)


def _check(definition: Definition, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
    kept, written = _inputs(definition, arguments)
    # Comparing values synchronises, which the capture of a CUDA graph forbids.
    is_on_gpu = any(tensor.is_cuda for tensor in (*kept.values(), *written))
    if is_on_gpu and torch.cuda.is_current_stream_capturing():
        return run()
    snapshot = InputSnapshot(kept, written)
    expected = _ask_fake(definition, arguments)
    result = run()

    for breach in snapshot.changes():
        raise ContractError(f"{definition.name} {breach.message}; add it to mutates_args")
    for output in tensors_in([result]):
        if any(shares_storage(output, tensor) for tensor in written):
            continue
        for breach in aliases(output, kept):
            raise ContractError(
                f"{definition.name} {breach.message}; return a new tensor, such as a .clone()"
            )
    if isinstance(expected, Exception):
        raise ContractError(
            f"{definition.name} served a call for which its fake raises {expected!r}; mend the fake"
        )
    if expected is not None:
        settled = settle(definition.name, definition.spec, result, written)
        for message in _disagreements(tensors_in([settled]), expected):
            raise ContractError(f"{definition.name} {message}; make the fake and the kernel agree")
    return result


def _inputs(
    definition: Definition, arguments: dict[str, Any]
) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The tensors that the op must leave alone, by name, and those that it may write."""
    kept, written = {}, []
    for name, value in arguments.items():
        for index, tensor in enumerate(tensors_in([value])):
            if tensor.layout is not torch.strided:
                continue
            if name in definition.spec.schema.mutated:
                written.append(tensor)
            else:
                kept[name if tensor is value else f"{name}[{index}]"] = tensor
    return kept, written


def _ask_fake(definition: Definition, arguments: dict[str, Any]) -> list[Tensor] | Exception | None:
    """The tensors that the fake returns, or its error, or None if there is nothing to ask."""
    spec = definition.spec
    if spec.fake is None or not spec.schema.results:
        return None
    try:
        return tensors_in([definition.fake.expected(arguments)])
    except Exception as error:
        # A reference that cannot be traced is no fault in an eager program.
        is_reference = getattr(spec.fake, "__wrapped__", None) is spec.function
        return None if is_reference else error


def _disagreements(reals: list[Tensor], fakes: list[Tensor]) -> Iterator[str]:
    if len(reals) != len(fakes):
        yield f"returned {len(reals)} tensors where its fake returns {len(fakes)}"
    for real, fake in zip(reals, fakes, strict=False):
        yield from (breach.message for breach in differences(real, fake, "its fake"))
        yield from (breach.message for breach in wrong_strides(real, fake))


if os.environ.get("OPSTRATA_CHECK", "").strip().lower() not in ("", "0", "false", "no", "off"):
    watchers.append(_check)
