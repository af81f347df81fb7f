"""Profiles: the winners that `opstrata tune` measured, read as plain data."""

import json
import os
import warnings
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opstrata.platforms import Platform, get_platform
from opstrata.platforms.internal import is_same_device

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


@dataclass
class Profile:
    """A profile file's contents: the hardware that it is for, and its rules in order of trial."""

    path: str
    hardware: Mapping[str, Any]
    rules: list[Rule]
    launch_settings: Mapping[str, Any]  # By a table's name. The catalogue's kernels read them.
    _warned: bool = field(default=False, init=False)

    def suits(self, platform: Platform) -> bool:
        return is_same_device(self.hardware, platform)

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
    with (file := Path(path)).open("rb") as stream:
        content = stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{file} is no profile: it is over the limit of {MAX_BYTES >> 20} MiB")
    try:
        data = json.loads(content)
        if _field(data, "format", str) != "opstrata.profile":
            raise ValueError(f"its format is {data['format']!r}")
        version = _field(data, "version", int)
        if version <= FORMAT_VERSION:
            rules = [_rule(each) for each in _field(data, "rules", list)]
            hardware = _field(data, "hardware", dict)
            settings = _field({"launch_settings": {}} | data, "launch_settings", dict)
            kind, name = _field(hardware, "kind", str), _field(hardware, "name", str)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{file} is damaged or is no profile ({error}); write one with `opstrata tune`"
        ) from None
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{file} has format version {version}, and this opstrata-core-ops reads up to "
            f"{FORMAT_VERSION}; upgrade it, or tune again with this release"
        )
    rules.sort(key=lambda rule: (not rule.dtypes, rule.first))  # With no dtype it is a last resort.
    profile = Profile(str(file), hardware, rules, settings)
    here = get_platform("cpu" if kind == "cpu" else None)
    if not profile.suits(here):
        profile.warn(f"was measured on {name}, not {here.name}; the defaults apply")
    return profile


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
