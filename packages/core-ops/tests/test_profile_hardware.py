"""A profile knows its AMD GPU under each of the names that sysfs and HIP give it."""

import json
import warnings

import pytest
import torch
from torch import Tensor

from opstrata.core import load_profile, op
from opstrata.platforms import Platform, use_platform

SYSFS, HIP = "AMD Instinct MI300X OAM", "AMD Instinct MI300X"


@op("profile_hardware::f")
def f(x: Tensor) -> Tensor:
    return x * 0


f.kernel("usual", priority=200)(lambda x: x * 0 + 1)
f.kernel("tuned")(lambda x: x * 0 + 2)
RULE = {"op": f.name, "kernel": "tuned", "dtypes": {}, "token_argument": "x", "row_dims": 1}


def gpu(name, target="gfx942", units=304, gib=192):
    memory = int(gib * 2**30)
    return {"name": name, "features": [target], "multiprocessors": units, "memory_bytes": memory}


@pytest.mark.parametrize(
    ("saved", "here", "applies"),
    [
        (gpu(HIP, gib=191.98), gpu(SYSFS), True),
        (gpu(SYSFS), gpu(f"{HIP} VF", gib=191.7), True),
        (gpu(HIP), gpu("AMD gfx942"), True),
        (gpu(SYSFS), gpu("AMD Radeon Graphics"), True),
        (gpu("AMD Instinct MI325X", gib=256), gpu("AMD Instinct MI325 OAM", gib=256), True),
        ({"name": HIP}, gpu(SYSFS), True),
        ({"name": HIP}, gpu("AMD gfx942"), False),
        ({"name": HIP}, gpu("AMD Instinct MI300A"), False),
        (gpu(HIP), gpu("AMD gfx942", gib=256), False),
        (gpu(HIP), gpu("AMD gfx950", "gfx950"), False),
        (gpu(HIP), gpu(SYSFS, units=38), False),
        (gpu("AMD Instinct MI350X", "gfx950"), gpu("AMD Instinct MI355 OAM", "gfx950"), False),
        (gpu(f"emulated {HIP}"), gpu(HIP), False),
    ],
)
def test_a_profile_applies_to_its_own_gpu_only(tmp_path, saved, here, applies):
    document = {
        "format": "opstrata.profile",
        "version": 1,
        "hardware": {"kind": "hip", **saved},
        "rules": [{**RULE, "min_tokens": 0, "max_tokens": None}],
    }
    (tmp_path / "p.json").write_text(json.dumps(document))
    with use_platform(Platform("hip", **here)), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load_profile(tmp_path / "p.json")
        assert f(torch.ones(1)).item() == (2 if applies else 1)
    assert any("was measured on" in str(each.message) for each in caught) != applies
