"""The list syntax that CUDA_VISIBLE_DEVICES and ROCm's variables share."""

import re
from collections.abc import Sequence


def visible_indices(value: str | None, uuids: Sequence[str]) -> list[int]:
    """The positions in `uuids` that a variable's value names, in its order; None names them all.

    An entry is an index, or enough of a "GPU-" UUID to match one device. The list ends at the
    first entry that is neither. Repeats are kept, because the vendors treat them differently.
    """
    if value is None:
        return list(range(len(uuids)))
    indices = []
    for entry in value.lower().split(","):
        # The drivers read the leading digits of an index and ignore what follows them.
        if number := re.match(r"\s*\+?([0-9]+)", entry):
            matches = [int(number[1])] if int(number[1]) < len(uuids) else []
        elif (prefix := entry.strip()).startswith("gpu-"):
            matches = [i for i, uuid in enumerate(uuids) if uuid.lower().startswith(prefix)]
        else:
            break
        if len(matches) != 1:
            break
        indices += matches
    return indices
