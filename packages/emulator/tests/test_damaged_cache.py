"""A damaged file in the cache is built again."""

import ctypes

import pytest
import torch
import triton
import triton.language as tl

from opstrata.emulator import emulate
from opstrata.emulator._base.building import NativeLibrary

DAMAGES = {
    "emptied": lambda contents: b"",
    "halved": lambda contents: contents[: len(contents) // 2],
    "zeroed": lambda contents: bytes(len(contents)),
    "changed": lambda contents: contents.replace(b"7", b"8").replace(b"\x07", b"\x08"),
}
each_damage = pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    with emulate():  # So that the emulator's own libraries are loaded from the usual one.
        seven()
    monkeypatch.setenv("OPSTRATA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def spoil(folder, pattern, damage):
    files = [each for each in folder.rglob(pattern) if each.is_file()]
    assert files
    for file in files:
        file.write_bytes(damage(file.read_bytes()))


def seven():
    @triton.jit
    def kernel(out):
        tl.store(out, 7)

    out = torch.zeros(1, dtype=torch.int32, device="cuda")
    kernel[(1,)](out)
    return out.item()


@pytest.mark.sampled(3)
@each_damage
@pytest.mark.parametrize("pattern", ["*.cubin", "kernel.json", "__grp__*"])
def test_a_kernels_build(cache, pattern, damage):
    with emulate():
        assert seven() == 7
        spoil(cache, pattern, damage)
        assert seven() == 7


def test_a_build_by_the_real_compiler(cache):
    with emulate(compile=True):
        assert seven() == 7
        assert list(cache.rglob("*.ptx"))
        spoil(cache, "*.json", DAMAGES["halved"])
        assert seven() == 7


@each_damage
def test_a_native_library(cache, tmp_path, damage):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "seven.cpp").write_text('extern "C" int seven() { return 7; }')
    library = NativeLibrary("seven", tmp_path / "source", ("-fvisibility=default",), None)
    library.built()
    spoil(cache, "*.so", damage)
    assert ctypes.CDLL(str(library.built())).seven() == 7


@pytest.mark.exhaustive
@pytest.mark.parametrize("pattern", ["*.py", "*"])
def test_inductors_files(python, write, tmp_path, pattern):
    program = """
        import os, sys, torch
        from opstrata.emulator import emulate
        from kernels import summed

        with emulate():
            summed(8)
        os.environ["OPSTRATA_CACHE_DIR"] = "cache"
        with emulate():
            assert torch.compile(lambda x: x * 2 + 1)(torch.ones(4, device="cuda")).sum() == 12
    """
    write("program.py", program)
    for _ in range(2):
        status, output = python("program.py")
        assert status == 0, output
        spoil(tmp_path / "cache", pattern, DAMAGES["halved"])
