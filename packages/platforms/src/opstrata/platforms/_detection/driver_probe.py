"""A script that prints the CUDA driver's GPUs as JSON. It runs with the standard library alone."""

import ctypes
import json
import sys

# CUdevice_attribute values, from cuda.h.
_MULTIPROCESSORS, _L2_BYTES, _MAJOR, _MINOR = 16, 38, 75, 76


def _describe(driver: ctypes.CDLL, index: int) -> list[object]:
    def call(function: str, *arguments: object) -> None:
        if status := getattr(driver, function)(*arguments):
            raise RuntimeError(f"{function} failed with CUDA error {status}")

    def attribute(which: int) -> int:
        value = ctypes.c_int()
        call("cuDeviceGetAttribute", ctypes.byref(value), which, device)
        return value.value

    device, memory, name = ctypes.c_int(), ctypes.c_size_t(), ctypes.create_string_buffer(256)
    call("cuDeviceGet", ctypes.byref(device), index)
    call("cuDeviceGetName", name, len(name), device)
    call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    arch = attribute(_MAJOR), attribute(_MINOR)
    sizes = memory.value, attribute(_MULTIPROCESSORS), attribute(_L2_BYTES)
    return [name.value.decode(), arch, *sizes]


def _survey() -> dict[str, object]:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return {"version": 0, "gpus": []}
    version, count = ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) == 0:
        driver.cuDriverGetVersion(ctypes.byref(version))
        driver.cuDeviceGetCount(ctypes.byref(count))
    return {"version": version.value, "gpus": [_describe(driver, i) for i in range(count.value)]}


if __name__ == "__main__":
    print(f"opstrata:{json.dumps(_survey())}")
