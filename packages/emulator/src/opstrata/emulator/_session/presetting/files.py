"""Find a preset's file, and run it."""

import functools
import os
import sys
import traceback
import uuid
from pathlib import Path
from types import ModuleType

from opstrata.emulator._session.preset import Preset

# Each file in presets/, with the packages by which its engine is recognised.
BUILT_IN = {
    "sglang": ("sglang", "sgl_kernel"),
    "tokenspeed": ("tokenspeed", "tokenspeed_kernel"),
    "vllm": ("vllm",),
}


def locate_preset(preset: str | os.PathLike[str]) -> Path:
    """The absolute path for a built-in preset's name, or for the path of a user's file."""
    from opstrata.platforms.internal import unknown

    if not isinstance(preset, str | os.PathLike):
        raise TypeError(f"preset must be a name such as 'vllm', a path or a Preset; got {preset!r}")
    if isinstance(preset, str) and preset in BUILT_IN:
        return Path(__file__).parent.with_name("presets") / f"{preset}.py"
    if isinstance(preset, str) and not preset.endswith(".py") and os.sep not in preset:
        raise ValueError(f"{unknown('preset', preset, BUILT_IN)}, or the path of a .py file")
    return Path(preset).absolute()


def load_preset(file: Path) -> Preset:
    """Raises ValueError unless the file runs, and defines a preset."""
    try:
        source = file.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read the preset {file}: {error.strerror}") from None
    return _run(str(file), source)


@functools.cache
def _run(file: str, source: bytes) -> Preset:
    module = ModuleType(f"opstrata_preset_{uuid.uuid5(uuid.NAMESPACE_URL, file).hex}")
    module.__file__ = file
    sys.modules[module.__name__] = module  # Where dataclasses and pickle look for its names.
    try:
        exec(compile(source, file, "exec"), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == file]
        place = f" at line {lines[-1]}" if lines else ""
        raise ValueError(
            f"the preset {file} failed{place}: {type(error).__name__}: {error}"
        ) from error
    preset = vars(module).get("preset")
    if not isinstance(preset, Preset):
        raise ValueError(f"{file} is no preset: it must set `preset = opstrata.emulator.Preset()`")
    return preset
