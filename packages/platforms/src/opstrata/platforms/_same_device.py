"""Whether a device that a file describes is the one that is here."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from opstrata.platforms._platform import Platform


def is_same_device(saved: Mapping[str, Any], here: Platform) -> bool:
    """`saved` has a "kind" and a "name", and may have other facts under `Platform`'s names."""
    if saved["kind"] != here.kind:
        return False
    if saved["name"] == here.name:
        return True
    # The emulator's times say nothing about the GPU that it stands for.
    if here.kind != "hip" or saved["name"].startswith("emulated "):
        return False
    return _is_same_amd_gpu(saved, here)


def _is_same_amd_gpu(saved: Mapping[str, Any], here: Platform) -> bool:
    """sysfs says "AMD Instinct MI300X OAM" where HIP has no "OAM", and either may not know.

    So no fact that both sides have may differ, and the model or all the rest must be known.
    """

    def fact(name: str, expected: type) -> Any:
        return saved[name] if type(saved.get(name)) is expected else None

    same_model = _agree(_instinct_model(saved["name"]), _instinct_model(here.name))
    same_memory = None
    if fact("memory_bytes", int) and here.memory_bytes:
        # The runtime keeps a little for itself.
        same_memory = math.isclose(saved["memory_bytes"], here.memory_bytes, rel_tol=0.05)
    same_facts = [
        _agree(_target(fact("features", list) or ()), _target(here.features)),
        _agree(fact("multiprocessors", int), here.multiprocessors),
        same_memory,
    ]
    if same_model is False or False in same_facts:
        return False
    return same_model is True or all(same_facts)


def _agree(first: object, second: object) -> bool | None:
    """None if either is not known."""
    return None if first is None or second is None else first == second


def _instinct_model(name: str) -> str | None:
    """Without the X, which some boards leave out: an MI325X may say "MI325 OAM"."""
    found = re.search(r"MI\d+A?", name)
    return found[0] if found else None


def _target(features: Iterable[object]) -> str | None:
    return next((each for each in map(str, features) if each.startswith("gfx")), None)
