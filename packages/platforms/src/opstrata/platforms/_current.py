"""The platform in force: an override if there is one, else what is detected."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

from opstrata.platforms._detection import detect
from opstrata.platforms._gpus import NAMED
from opstrata.platforms._platform import KINDS, Platform
from opstrata.platforms._plugins import plugin_platforms
from opstrata.platforms._spelling import unknown
from opstrata.platforms._torch_private import constant_under_compile

# Keyed by a token for each open block, because threads may leave theirs in any order.
_blocks: dict[object, Platform] = {}
_override: Platform | None = None
_callbacks: list[Callable[[], object]] = []
_lock = threading.Lock()


def get_platform(device: str | torch.device | None = None) -> Platform:
    """The facts about a device. None, or a meta device, means this process's accelerator.

    Under `use_platform` or OPSTRATA_PLATFORM, every device is the override. This never starts
    CUDA, so the process can still fork, and it may be called under `torch.compile`.
    """
    # Dynamo guards on this read, so compiled code follows `use_platform`.
    if _override is not None:
        return _override
    if torch.compiler.is_dynamo_compiling():
        traced: Platform = getattr(_Traced, _traced_name(device))
        return traced
    return _ambient(device)


def use_platform(platform: str | Platform) -> contextlib.AbstractContextManager[Platform]:
    """Within the block, every device in every thread is this platform. Blocks nest.

    Takes a named device ("h100"), a kind ("xpu"), a plugin's name or a Platform. A kind has this
    machine's facts if this machine has such a device, and otherwise none.
    """
    if platform is current_platform:
        platform = get_platform()
    if not isinstance(platform, str | Platform):
        raise TypeError(f"use_platform takes a name such as 'h100' or a Platform, got {platform!r}")
    return _overriding(_named(platform, "platform") if isinstance(platform, str) else platform)


def on_platform_change(callback: Callable[[], object]) -> None:
    """Call `callback()` just after each `use_platform` block is entered, and after it is left."""
    if not callable(callback):
        raise TypeError(f"on_platform_change takes a function of no arguments, got {callback!r}")
    _callbacks.append(callback)


class _CurrentPlatform:
    """Forwards every attribute to `get_platform()`."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        # Tools that inspect a module probe for such names, and must not set off detection.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(get_platform(), name)

    def __str__(self) -> str:
        return str(get_platform())

    def __repr__(self) -> str:
        return "opstrata.platforms.current_platform"


current_platform = cast(Platform, _CurrentPlatform())
"""Stands for whatever `get_platform()` gives at each use, so it is safe to import early."""


class _Traced:
    """Holds each platform that compiled code has asked for.

    Dynamo cannot trace detection, nor call methods on an object that a constant function returns.
    It can take a constant name, and read the object from an attribute of that name.
    """


@constant_under_compile
def _traced_name(device: str | torch.device | None) -> str:
    platform = _ambient(device)
    name = f"platform_{hash(platform) % 2**64}"
    if not hasattr(_Traced, name):
        setattr(_Traced, name, platform)
    return name


def _ambient(device: str | torch.device | None) -> Platform:
    if name := os.environ.get("OPSTRATA_PLATFORM"):
        return _named(name, "OPSTRATA_PLATFORM")
    return detect.accelerator() if device is None else detect.platform_of(device)


def _named(name: str, what: str) -> Platform:
    key = name.strip().lower()
    if key in NAMED:
        return NAMED[key]
    if key == "cpu":
        return detect.cpu()
    if key in KINDS:
        detected = detect.accelerator()
        return detected if detected.kind == key else Platform(key)
    if key in plugin_platforms():
        return plugin_platforms()[key]
    raise unknown(what, name, [*NAMED, *KINDS, *plugin_platforms()])


@contextlib.contextmanager
def _overriding(platform: Platform) -> Iterator[Platform]:
    token = object()
    try:
        _switch(token, platform)
        yield platform
    finally:
        _switch(token, None)


def _switch(token: object, platform: Platform | None) -> None:
    global _override  # noqa: PLW0603
    with _lock:
        if platform is None:
            del _blocks[token]
        else:
            _blocks[token] = platform
        _override = next(reversed(_blocks.values()), None)
    for callback in _callbacks:
        callback()
