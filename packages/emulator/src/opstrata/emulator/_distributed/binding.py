"""What native/c10d.cpp has. It is built when it is first needed."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch

from opstrata.emulator._torch.binding import BODY_KEY, built_for_torch, own_library

_C10D = "__torch__.torch.classes.c10d"
_OPS = (
    "stream_work(Device device, int lane, int ticket, Tensor[] outputs, bool is_barrier)"
    f" -> {_C10D}.Work",
    f"premul_factor({_C10D}.ReduceOp op) -> Any",
)


def call_native(name: str, *arguments: Any) -> Any:
    """Past every mode, since it is no part of the user's program."""
    _library()
    op = getattr(torch.ops._emulator, name).default
    with torch._C.DisableTorchFunction():
        return op._op_dk(getattr(torch._C.DispatchKey, BODY_KEY), *arguments)


@functools.cache
def register_timer() -> None:
    """For DistributedDataParallel. torch has no way to undo it."""
    _library().register_timer()


@functools.cache
def _library() -> ctypes.PyDLL:
    library = ctypes.PyDLL(str(built_for_torch("c10d", Path(__file__).with_name("native"))))
    for schema in _OPS:
        own_library().define(schema)
    library.register_kernels()
    return library
