"""What is owed for a NaN or an infinity in the inputs, where the op has not said that it takes one.

Right kernels differ there. One that skips a masked block never meets the NaN in it, while a
reference that multiplies it by zero does. So only what any implementation must give is judged.
"""

import torch
from torch import Tensor

from opstrata.harness.nesting import tensors_of
from opstrata.harness.tensors import Results, first_index, is_number_type
from opstrata.verify._findings import Fault, Kind
from opstrata.verify._oracle.compare import is_plain


def well_defined(native: Results, clean: Results, has_nan: bool) -> dict[str, Tensor]:
    """By result, the elements that have one right answer.

    Args:
        native: The reference's results.
        clean: Its results with ordinary numbers in place of the NaN or infinities.
        has_nan: Whether the inputs hold NaN. Then only rows that it leaves alone count. An infinity
            leaves a row of floats well defined unless it makes a NaN there.
    """
    masks = {}
    for name, tensor in tensors_of(native).items():
        if not is_plain(tensor.dtype) or tensor.shape != clean[name].shape:
            masks[name] = torch.zeros(tensor.shape, dtype=torch.bool)
            continue
        values = tensor.double()
        if has_nan or not tensor.is_floating_point() or tensor.itemsize == 1:
            is_sound = values == clean[name].double()
        else:
            is_sound = ~values.isnan()
        masks[name] = values.isfinite() & _in_whole_row(is_sound)
    return masks


def lost_nan(results: Results, native: Results, clean: Results, moved: Results) -> Fault | None:
    """A row of ordinary numbers where the reference passes a NaN on.

    Args:
        results: The kernel's.
        native: The reference's, for the same inputs.
        clean: The reference's, with ordinary numbers in place of the NaN.
        moved: The same with other numbers there. Only where these two differ does a result depend
            on the elements that hold NaN.
    """
    floats = {n: t for n, t in tensors_of(native).items() if is_number_type(t.dtype)}
    is_quantised = any(tensor.itemsize == 1 for tensor in tensors_of(native).values())
    if is_quantised and not all(results[name].double().isfinite().all() for name in floats):
        return None  # Either the data or its scale may carry it.
    for name, tensor in floats.items():
        if not tensor.shape == clean[name].shape == moved[name].shape:
            continue
        got, before, after = results[name].double(), clean[name].double(), moved[name].double()
        is_owed = tensor.double().isnan() & before.isfinite() & (before != after)
        is_lost = is_owed & (_in_whole_row(got.isfinite()) if got.ndim > 1 else got.isfinite())
        if is_lost.any():
            at = first_index(is_lost)
            message = (
                f"{name}{list(at)} is {float(got[at]):.7g} where the reference passes a NaN on; "
                "tl.maximum, tl.minimum and tl.clamp drop NaN unless given propagate_nan="
            )
            return Fault(Kind.LOST_NAN, message, element=(name, at))
    return None


def index_out_of_range(
    results: Results, native: Results, clean: Results, inputs: list[Tensor]
) -> Fault | None:
    """An index that leaves its row, where the reference's stay inside. Any inside will do.

    `inputs` hold the NaN or the infinities, and the other arguments are those of `lost_nan`.
    """
    width = max((tensor.shape[-1] for tensor in inputs if tensor.ndim), default=0)
    for name, tensor in tensors_of(native).items():
        if tensor.dtype not in (torch.int32, torch.int64) or not tensor.numel():
            continue
        given = torch.cat([tensor.flatten(), clean[name].flatten()])
        least = min(int(given.min()), 0)
        is_outside = (results[name] < least) | (results[name] >= width)
        if least >= -1 and given.max() < width and is_outside.any():
            at = first_index(is_outside)
            message = (
                f"{name}{list(at)} is {int(results[name][at])}, which is no index into a row of "
                f"{width}; the reference gives {int(tensor[at])}"
            )
            return Fault(Kind.WRONG_VALUES, message, element=(name, at))
    return None


def _in_whole_row(mask: Tensor) -> Tensor:
    return mask.all(-1, keepdim=True) if mask.ndim else mask
