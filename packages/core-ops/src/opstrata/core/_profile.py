"""Profiles: the winners that `opstrata tune` measured, read as plain data."""

import json
import math
import os
import re
import warnings
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opstrata.platforms import Platform, get_platform

FORMAT_VERSION = 1
MAX_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Rule:
    """One entry of a profile: the kernel that won for some dtypes and a range of token counts.

    The range is from `first` to `last`, where None means no upper end. The token count is the
    product of `argument`'s sizes, less its `row_dims` last ones.
    """

    op: str
    kernel: str
    dtypes: Mapping[str, str]
    argument: str | None
    row_dims: int
    first: int
    last: int | None

    def matches(self, arguments: Mapping[str, Any]) -> bool:
        counted = arguments.get(self.argument or "")
        if self.argument is not None and not hasattr(counted, "shape"):
            return False
        return all(
            str(getattr(arguments.get(name), "dtype", None)) == f"torch.{dtype}"
            for name, dtype in self.dtypes.items()
        )

    def __str__(self) -> str:
        if self.last is None:
            return f"{self.first} tokens or more" if self.first else "any number of tokens"
        return f"{self.first} to {self.last} tokens"


@dataclass(frozen=True)
class Hardware:
    """The device that a profile was measured on. A fact that the file lacks is None."""

    kind: str
    name: str
    target: str | None  # AMD's, such as "gfx942".
    multiprocessors: int | None
    memory_bytes: int | None

    def matches(self, platform: Platform) -> bool:
        if platform.kind != self.kind:
            return False
        if platform.name == self.name:
            return True
        # The emulator's times say nothing about the GPU that it stands for.
        if self.kind != "hip" or self.name.startswith("emulated "):
            return False
        return self._is_same_amd_gpu(platform)

    def _is_same_amd_gpu(self, platform: Platform) -> bool:
        """sysfs says "AMD Instinct MI300X OAM" where HIP has no "OAM", and either may not know.

        So no fact that both sides have may differ, and the model or all the rest must be known.
        """
        same_model = _agree(_instinct_model(self.name), _instinct_model(platform.name))
        same_memory = None
        if self.memory_bytes and platform.memory_bytes:
            # The runtime keeps a little for itself.
            same_memory = math.isclose(self.memory_bytes, platform.memory_bytes, rel_tol=0.05)
        same_facts = [
            _agree(self.target, _amd_target(platform.features)),
            _agree(self.multiprocessors, platform.multiprocessors),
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


def _amd_target(features: Iterable[object]) -> str | None:
    return next((each for each in map(str, features) if each.startswith("gfx")), None)


@dataclass
class Profile:
    """A profile file's contents: the hardware that it is for, and its rules in order of trial."""

    path: str
    hardware: Hardware
    rules: list[Rule]
    _warned: bool = field(default=False, init=False)

    def suits(self, platform: Platform) -> bool:
        return self.hardware.matches(platform)

    def kernel_exists(self, rule: Rule, kernels: Container[str]) -> bool:
        if rule.kernel not in kernels:
            self.warn(f"names {rule.kernel!r}, which {rule.op} lacks; the defaults apply there")
        return rule.kernel in kernels

    def warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"the profile {self.path} {problem}", stacklevel=4)


def read_profile(path: str | os.PathLike[str]) -> Profile:
    """Raises ValueError for a file that is damaged, no profile, or of a newer format."""
    file = Path(path)
    with file.open("rb") as stream:
        content = stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{file} is no profile: it is over the limit of {MAX_BYTES >> 20} MiB")
    try:
        data = json.loads(content)
        if _field(data, "format", str) != "opstrata.profile":
            raise ValueError(f"its format is {data['format']!r}")
        version = _field(data, "version", int)
        if version <= FORMAT_VERSION:
            profile = Profile(
                str(file),
                _hardware(_field(data, "hardware", dict)),
                # A rule that names no dtype is a last resort.
                sorted(
                    map(_rule, _field(data, "rules", list)), key=lambda r: (not r.dtypes, r.first)
                ),
            )
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{file} is damaged or is no profile ({error}); write one with `opstrata tune`"
        ) from None
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{file} has format version {version}, and this opstrata-core-ops reads up to "
            f"{FORMAT_VERSION}; upgrade it, or tune again with this release"
        )
    here = get_platform("cpu" if profile.hardware.kind == "cpu" else None)
    if not profile.suits(here):
        measured_on = profile.hardware.name
        profile.warn(f"was measured on {measured_on}, not {here.name}; the defaults apply")
    return profile


def _hardware(data: dict[str, Any]) -> Hardware:
    def optional(name: str, expected: type) -> Any:
        value = data.get(name)
        return value if type(value) is expected else None

    return Hardware(
        kind=_field(data, "kind", str),
        name=_field(data, "name", str),
        target=_amd_target(optional("features", list) or ()),
        multiprocessors=optional("multiprocessors", int),
        memory_bytes=optional("memory_bytes", int),
    )


def _rule(data: Any) -> Rule:
    rule = Rule(
        op=_field(data, "op", str),
        kernel=_field(data, "kernel", str),
        dtypes=_field(data, "dtypes", dict),
        argument=_field(data, "token_argument", str, type(None)),
        row_dims=_field(data, "row_dims", int),
        first=_field(data, "min_tokens", int),
        last=_field(data, "max_tokens", int, type(None)),
    )
    for name in rule.dtypes:
        _field(rule.dtypes, name, str)
    if rule.last is not None and rule.last < rule.first:
        raise ValueError(f"max_tokens {rule.last} is below min_tokens {rule.first}")
    return rule


def _field(data: Any, name: str, *types: type) -> Any:
    if not isinstance(data, dict) or name not in data:
        raise ValueError(f"{name!r} is missing")
    value = data[name]
    if type(value) not in types or (type(value) is int and value < 0):
        raise ValueError(f"{name!r} cannot be {value!r:.40}")
    return value
