"""The native device's C interface, and the few ops of its own that pass tensors or errors."""

import ctypes
import functools
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from opstrata.emulator._base.building import NativeLibrary

# No tensor has this dispatch key, so what is registered for it runs only when it is asked for.
BODY_KEY = "PrivateUse3"


class Settings(ctypes.Structure):
    """The device's switches. state.h explains them."""

    _fields_ = (
        ("device_count", c_int64),
        ("memory_bytes", c_int64),
        ("reports_waits", c_int64),
        ("skips_work", c_int64),
        ("is_estimating", c_int64),
    )


class BlockFacts(ctypes.Structure):
    """One block of memory. A negative `device` means pinned host memory."""

    _fields_ = (
        ("begin", c_int64),
        ("end", c_int64),
        ("is_poisoned", c_int64),
        ("device", c_int64),
        ("serial", c_int64),
        ("pool", c_int64),
    )


class Usage(ctypes.Structure):
    """One GPU's memory, in bytes. What is reserved includes the free blocks of graphs' pools."""

    _fields_ = (
        ("allocated", c_int64),
        ("peak_allocated", c_int64),
        ("reserved", c_int64),
        ("peak_reserved", c_int64),
        ("blocks", c_int64),
    )


class RawLine(ctypes.Structure):
    """A line of Python, or with no `file` none."""

    _fields_ = (("file", c_char_p), ("number", c_int64))


class Origin(ctypes.Structure):
    """When and where a graph's step was captured. history.h explains it."""

    _fields_ = (("lines", RawLine * 2), ("moment", c_int64), ("graph", c_int64))


class RawSide(ctypes.Structure):
    """One side of a race. work.h explains it."""

    _fields_ = (
        ("label", c_char_p),
        ("argument", c_int64),
        ("lines", RawLine * 2),
        ("is_replayed", c_int64),
        ("mode", c_int64),
        ("device", c_int64),
        ("stream", c_int64),
        ("branch", c_int64),
    )


class RawRace(ctypes.Structure):
    """A race in the device's own terms."""

    _fields_ = (("cause", c_int64), ("excuse", c_int64), ("earlier", RawSide), ("later", RawSide))


AddressVisitor = ctypes.CFUNCTYPE(None, c_void_p)

# Each function's result, and then its parameters.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    # backend.cpp
    "device_settings": (POINTER(Settings),),
    "replace_cuda": (None, c_bool),
    "restore_cuda": (None, c_bool),
    "require_initialisation": (None,),
    "exchange_attention_choice": (None,),
    "set_default_generator": (None, c_int, c_void_p),
    "restart_stream_pools": (None,),
    "get_device": (c_int,),
    "set_device": (None, c_int),
    "get_stream": (c_int64, c_int),
    "set_stream": (None, c_int, c_int64),
    "capture_on_stream": (c_int64, c_int, c_int64),
    "begin_capture": (None, c_int, c_int64, c_int64, c_int64),
    "end_capture": (None, c_int64),
    # memory.cpp
    "find_block": (c_bool, c_void_p, POINTER(BlockFacts)),
    "latest_serial": (c_int64,),
    "poison_block": (None, c_void_p),
    "mark_captured": (None, c_void_p),
    "memory_usage": (POINTER(Usage), c_int),
    "use_pool": (None, c_int64),
    "release_pool": (None, c_int64),
    "set_thread_pool": (None, c_int64),
    "visit_blocks_in_use": (None, c_int64, AddressVisitor),
    "set_block_in_use": (None, c_void_p, c_bool),
    "owns_its_block": (c_bool, c_void_p),
    "set_owns_its_block": (None, c_void_p, c_bool),
    "forbid_storage": (None, c_void_p, c_char_p),
    "list_storages": (None,),
    "forbid_listed_storages": (None, c_char_p),
    # order/
    "set_machinery": (None, c_char_p),
    "open_pinned": (None, c_void_p),
    "close_pinned": (None,),
    "keep_guarding": (None,),
    "check_launch": (c_bool, c_char_p, c_int, c_int64, c_bool, c_void_p),
    "check_work": (c_bool, c_char_p, c_int, c_int64, c_char_p, c_int64),
    "show_to_other_ranks": (None, c_int, c_int64),
    "next_race": (c_bool, POINTER(RawRace)),
    "finish_all_work": (None,),
    "find_origin": (None, c_int64, POINTER(Origin)),
    "begin_replay": (None, c_int, c_int64),
    "begin_step": (None, POINTER(Origin), c_int64),
    "end_replay": (None,),
    # operators.cpp
    "register_kernel": (c_void_p, *[c_char_p] * 8),
    "unregister_kernel": (None, c_void_p),
    "step_address": (c_void_p, c_void_p, c_size_t),
    "destroy_step": (None, c_void_p),
    "forbid_tensor": (None, c_void_p, c_char_p),
}
_OWN_OPS = {
    "replay": "(int step) -> ()",
    "resize_storage": "(Storage storage, int size) -> ()",
    "synchronize": "(int device) -> ()",
    "view_on_gpu": "(Tensor tensor, int device) -> Tensor",
}


def built_device() -> Path:
    return built_for_torch("device", Path(__file__).with_name("native"))


def built_for_torch(name: str, folder: Path) -> Path:
    """A shared library, which is tied to this very build of torch."""
    root = Path(torch.__file__).parent
    flags = ("-O1", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    return NativeLibrary(
        name,
        folder,
        flags,
        made_for=(torch.__version__, torch.version.git_version),
        path_flags=("-isystem", str(root / "include"), f"-L{root / 'lib'}"),
        libraries=("c10", "torch_cpu", "torch_python"),
    ).built()


@functools.cache
def native() -> ctypes.PyDLL:
    """The library, which is built first if it has to be. Loading it changes nothing in torch."""
    library = ctypes.PyDLL(str(built_device()))  # It keeps the GIL, since no call is long.
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


@functools.cache
def settings() -> Settings:
    found: Settings = native().device_settings().contents
    return found


@functools.cache
def own_library() -> torch.library.Library:
    return torch.library.Library("_emulator", "FRAGMENT")


def call_own_op(name: str, *arguments: Any) -> Any:
    """Past every mode, since it is no part of the user's program."""
    with torch._C.DisableTorchFunction():
        return _own_op(name)(*arguments)


@functools.cache
def _own_op(name: str) -> Any:
    own_library().define(name + _OWN_OPS[name])
    words = f"_emulator::{name}", "", BODY_KEY, name, "", "", "", ""
    native().register_kernel(*(word.encode() for word in words))
    op = getattr(torch.ops._emulator, name).default
    return functools.partial(op._op_dk, getattr(torch._C.DispatchKey, BODY_KEY))
