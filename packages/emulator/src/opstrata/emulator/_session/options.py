"""The options that `emulate`, the pytest plugin and the command share, and starting from them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

from opstrata.emulator._runtime.allowing import Allowances
from opstrata.emulator._runtime.session import EmulatedGpu, Session
from opstrata.emulator._session.preset import Preset, check_extensions
from opstrata.emulator._session.presetting.files import load_preset, locate_preset

if TYPE_CHECKING:
    from opstrata.platforms import Platform

_MOST_DEVICES = 64
AUTOTUNE_MODES = ("all", "first")


@dataclass(frozen=True)
class Options:
    """The arguments of `emulate`."""

    gpu: "str | Platform"
    devices: int = 1
    strict: bool = False
    compile: bool = False
    extensions: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    preset: str | os.PathLike[str] | Preset | None = None
    autotune: str = "all"

    def checked(self) -> "Options":
        """These options, in a form that holds in any working directory.

        Raises ValueError or TypeError for what cannot be emulated.
        """
        find_platform(self.gpu)
        if type(self.devices) is not int or not 1 <= self.devices <= _MOST_DEVICES:
            raise ValueError(f"devices must be from 1 to {_MOST_DEVICES}, got {self.devices!r}")
        if self.autotune not in AUTOTUNE_MODES:
            raise ValueError(f"autotune must be 'all' or 'first', got {self.autotune!r}")
        check_extensions(self.extensions)
        Allowances(self.allow)
        if self.preset is None or isinstance(self.preset, Preset):
            return self
        file = locate_preset(self.preset)
        load_preset(file)
        return replace(self, preset=str(file))

    @contextmanager
    def started(self) -> Iterator[Session]:
        # Imported here, since pytest imports this package in every run and torch takes seconds.
        from opstrata.emulator._session.installation import running
        from opstrata.emulator._session.presetting.effects import applied
        from opstrata.emulator._session.presetting.hints import suggesting_presets
        from opstrata.emulator._torch.runtime import NativeRuntime

        platform, preset = find_platform(self.gpu), self._preset()
        session = Session(
            EmulatedGpu(platform), NativeRuntime(platform, self.devices), self.strict, self.compile
        )
        session.is_private = False
        session.tries_each_config = self.autotune == "all"
        session.allowed = Allowances([*preset.allow, *self.allow])
        with running(session), suggesting_presets(session), applied(preset, self.extensions):
            yield session

    def _preset(self) -> Preset:
        if self.preset is None:
            return Preset()
        if isinstance(self.preset, Preset):
            return self.preset
        return load_preset(locate_preset(self.preset))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Options":
        fields = json.loads(text)
        tuples = {name: tuple(fields[name]) for name in ("extensions", "allow")}
        return cls(**{**fields, **tuples})


def find_platform(gpu: "str | Platform") -> "Platform":
    from opstrata.platforms import Platform
    from opstrata.platforms.internal import NAMED, unknown

    if isinstance(gpu, str):
        if gpu.strip().lower() not in NAMED:
            raise unknown("GPU", gpu, NAMED)
        return NAMED[gpu.strip().lower()]
    if not isinstance(gpu, Platform):
        raise TypeError(f"gpu must be a name such as 'h100' or a Platform, got {gpu!r}")
    if gpu.kind not in ("cuda", "hip"):
        raise ValueError(f"only NVIDIA and AMD GPUs can be emulated, and {gpu} is neither")
    return gpu
