"""Input generators: how to make an op's arguments from a shape."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from opstrata.signatures._table import OpTable

if TYPE_CHECKING:
    from opstrata.signatures import FormatSignature


@dataclass(frozen=True)
class Cost:
    """The least that one call must do.

    Attributes:
        bytes: Those read plus those written.
        operations: Its arithmetic, counting a multiplication and an addition as two.
    """

    bytes: int
    operations: int = 0


class InputGenerator:
    """Makes one op's arguments. Subclass it and write `generate`; the rest is optional.

    Draw every random number from `self.rng`, so that a seed reproduces a call and the global seed
    is left alone.

    `verify` derives its hard inputs from `generate`: it moves each integer of the shape, lays the
    tensors out in other ways, rescales the floats, gives indices and lengths hard values, and
    changes the options. It drops any call for which `generate` or the op's reference raises.
    `fixed_arguments`, `nonfinite_values`, `option_values` and `size_limits` tell it what it cannot
    work out.

    Args:
        op_family: The op's namespace, such as "opstrata".
        op_mode: The op's name within it.
        dtype: That of the floats, unless the format says otherwise.
        traits: Anything that a subclass wants to be told.
        format_signature: The formats that the tensors must have, if a kernel asks for any.
        device: By default the accelerator, or else the CPU.
        seed: For `self.rng`.
    """

    def __init__(
        self,
        op_family: str,
        op_mode: str,
        dtype: torch.dtype,
        traits: Mapping[str, Any] | None,
        *,
        format_signature: FormatSignature | None = None,
        device: str | torch.device | None = None,
        seed: int = 42,
    ) -> None:
        self.op_family = op_family
        self.op_mode = op_mode
        self.dtype = dtype
        self.traits = {} if traits is None else traits
        self.format_signature = format_signature
        self.device = _default_device() if device is None else torch.device(device)
        self.seed = seed
        # Meta tensors hold no values, and torch has no generator for them.
        self.rng = torch.Generator("cpu" if self.device.type == "meta" else self.device)
        self.rng.manual_seed(seed)

    def generate(self, *args: Any, **shape: Any) -> dict[str, Any]:
        """The op's keyword arguments at this shape. Raise ValueError for a shape it cannot take."""
        raise NotImplementedError(f"{type(self).__name__} must define generate(**shape)")

    def randn(self, *size: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Seeded normal values on this generator's device, in its dtype unless told otherwise."""
        values = torch.randn(size, generator=self.rng, device=self.device)
        return values.to(dtype or self.dtype)

    def cost(self, arguments: Mapping[str, Any]) -> Cost | None:
        """What a call needs. None means one read of each argument, and one write of each result."""
        return None

    def baselines(self, arguments: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
        """torch's own operators for this call, by name. Each takes the op's keyword arguments."""
        return {}

    def peers(self, arguments: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
        """Like `baselines`, for the kernels of other libraries that are installed."""
        return {}

    def make_valid(self, arguments: Mapping[str, Any]) -> None:
        """Overwrite, in place, the tensors of a replayed call that need particular values.

        A workload holds no tensor contents, so its calls come with normal values in floating-point
        tensors and zeros in the others. That does not suit lengths, slots or scales.
        """

    def fixed_arguments(self) -> Collection[str]:
        """Arguments that must keep their generated values, such as a cos/sin cache or scales."""
        return ()

    def nonfinite_values(self) -> Mapping[str, Sequence[float]] | None:
        """The infinities and NaN that each argument admits, such as `{"x": [-math.inf]}`.

        Given these, a kernel must match the reference everywhere, NaN for NaN. `{}` admits none.
        None leaves it to the verifier, which tries all three in the first floating-point argument
        and judges only the results that they leave well defined.
        """
        return None

    def option_values(self) -> Mapping[str, Sequence[Any]]:
        """Values to try for arguments that are not tensors, such as `{"window": [1, 24]}`.

        They replace the verifier's guesses for that argument; an empty list leaves it alone.
        """
        return {}

    def size_limits(self) -> Mapping[str, int]:
        """The largest meaningful value of a shape's key, such as `{"head_size": 256}`."""
        return {}


_factories: OpTable[Callable[..., InputGenerator]] = OpTable("input generator")


def set_input_generator(
    op_family: str, op_mode: str, factory: Callable[..., InputGenerator]
) -> None:
    """Give an op its generator, for `verify`, `compile`, `bench` and `tune`.

    Args:
        op_family: The op's namespace, such as "opstrata".
        op_mode: The op's name within it.
        factory: A subclass of `InputGenerator`, or anything that is called as one.

    Raises:
        TypeError: If it cannot be called.
    """
    if not callable(factory):
        raise TypeError(
            f"the input generator of {op_family}.{op_mode} must be a class or a function that "
            f"returns an InputGenerator, got {factory!r}"
        )
    _factories[op_family, op_mode] = factory


def get_input_generator(
    op_family: str,
    op_mode: str,
    dtype: torch.dtype,
    traits: Mapping[str, Any] | None,
    *,
    format_signature: FormatSignature | None = None,
    device: str | torch.device | None = None,
    seed: int = 42,
) -> InputGenerator:
    """A new generator for an op. The arguments are those of `InputGenerator`.

    Raises:
        KeyError: If the op has none. It lists the ops that have one.

    Example:
        >>> inputs = get_input_generator("opstrata", "rms_norm", torch.bfloat16, {})
        >>> arguments = inputs.generate(tokens=8, hidden=4096)
    """
    return _factories[op_family, op_mode](
        op_family,
        op_mode,
        dtype,
        traits,
        format_signature=format_signature,
        device=device,
        seed=seed,
    )


def _default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
