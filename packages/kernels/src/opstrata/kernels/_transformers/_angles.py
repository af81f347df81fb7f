"""A model's rotary embeddings: the modules that give its attention a cos and a sin.

`rope` has one angle for both features of a pair, so it needs a cos whose halves are equal. On a GPU
or in a graph the values cannot be read. There a patched embedding vouches for what it returns, for
as long as no other code has a say in it.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from opstrata.kernels._rope import rope
from opstrata.kernels._transformers._assumptions import Bindings, has_global_hooks, is_hooked
from opstrata.kernels._transformers._probing import random_tensors, stand_in
from opstrata.kernels._transformers._replacement import (
    NotReplaceableError,
    Replacement,
    stock_class,
)

_FREQUENCIES = "inv_freq"
_MOST_AXES = 8
_HALVES_DIFFER = "cos or sin was changed in place so that its halves differ; undo patch_model"


def frequencies_of(module: nn.Module) -> list[str]:
    """The names of the buffers that make it a rotary embedding."""
    return [name for name in module._buffers if name.endswith(_FREQUENCIES)]


def has_equal_halves(angles: Tensor) -> bool:
    """Whether the second half of the last dimension repeats the first."""
    half = angles.shape[-1] // 2
    return torch.equal(angles[..., :half], angles[..., half:])


def repeats_halves(embedding: nn.Module) -> bool:
    try:
        return all(map(has_equal_halves, _angles_of(embedding, torch.float32)))
    except Exception:  # It is another kind of embedding, such as a vision model's.
        return False


def bind(stock: Any, bindings: Bindings) -> None:
    bindings.require_original(bindings.add_member(stock, "forward"), f"{stock.__name__}.forward")


def vouching_forward(stock: Any, has_equal_halves: bool) -> Replacement:
    """Raises NotReplaceableError if there is nothing to vouch for."""
    if not has_equal_halves:
        raise NotReplaceableError("its halves differ")

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        cos, sin = stock.forward(self, *args, **kwargs)
        if is_hooked(self) or has_global_hooks() or "forward" in self.__dict__:
            return cos, sin
        if not torch.compiler.is_compiling() and not cos.is_cpu and cos.is_inference():
            with torch.inference_mode(False):  # Only such a tensor counts the writes to it.
                cos, sin = cos.clone(), sin.clone()
        cos._opstrata_vouched = sin, _versions(cos, sin)
        return cos, sin

    return Replacement(rope, (), forward)


def is_vouched_for(cos: Tensor, sin: Tensor) -> bool:
    """Whether these are as a patched embedding returned them."""
    vouched = getattr(cos, "_opstrata_vouched", None)
    if vouched is None or vouched[0] is not sin:
        return False
    if not torch.compiler.is_compiling():
        return bool(vouched[1] == _versions(cos, sin))
    # A graph counts no writes, and cannot branch on values. So it stops rather than go wrong.
    first, second = torch.stack([cos, sin]).chunk(2, -1)
    torch._assert_async(~((first - second).abs() > 0).any(), _HALVES_DIFFER)
    return True


def _versions(cos: Tensor, sin: Tensor) -> tuple[int, int] | None:
    if torch.compiler.is_compiling() or cos.is_inference():
        return None
    return cos._version, sin._version


def probe_angles(model: nn.Module, module: Any, dtype: torch.dtype) -> list[Tensor]:
    """Each cos and sin that the model's rotary embeddings would give the attention `module`.

    Raises NotReplaceableError if there is none, or if other code has a say in them.
    """
    config, angles = getattr(module, "config", None), []
    for source in model.modules():
        if frequencies_of(source) and getattr(source, "config", None) is config:
            angles += _angles_of(source, dtype)
    if not angles:
        raise NotReplaceableError(
            "the model has no rotary embedding that shows what its angles are"
        )
    return angles


def _angles_of(source: nn.Module, dtype: torch.dtype) -> list[Tensor]:
    kind, buffers = stock_class(source), frequencies_of(source)
    if is_hooked(source) or "forward" in vars(source):
        raise NotReplaceableError(
            f"a hook or a replaced forward of {kind.__name__} sets its angles"
        )
    Bindings(kind).require_original(kind.forward, f"{kind.__name__}.forward")
    copy = stand_in(source, kind)  # A dynamic one keeps state.
    for name in buffers:
        (copy._buffers[name],) = random_tensors(source.get_buffer(name).shape)
    x = torch.zeros(1, 3, 1, dtype=dtype)
    angles = _angles_at(copy, buffers, x, torch.arange(1, 4)[None])
    # An image's token has a position on each of several axes, and each half may follow another.
    for axes in range(2, _MOST_AXES + 1):
        positions = torch.arange(1, 3 * axes + 1).view(axes, 1, 3)
        with suppress(Exception):  # It takes another number of axes.
            angles += _angles_at(copy, buffers, x, positions)
    return angles


def _angles_at(copy: Any, buffers: list[str], x: Tensor, positions: Tensor) -> list[Tensor]:
    if _FREQUENCIES in buffers:
        return list(copy.forward(x, positions))
    # It has frequencies for each type of layer.
    layer_types = [name.removesuffix(f"_{_FREQUENCIES}") for name in buffers]
    used = [each for each in layer_types if not each.endswith("_original")]
    return [angles for each in used for angles in copy.forward(x, positions, each)]
