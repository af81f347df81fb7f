"""Stand-ins for CUDA extensions."""

import copy
import typing

import pytest
import torch

from opstrata.emulator import Unsupported, emulate


def test_an_extension_imports_and_cannot_be_called():
    with emulate(extensions=["acme_cuda", "torch.ops.acme_ops.supports_fp8=False"]):
        from acme_cuda.attention import forward

        assert torch.ops.acme_ops.supports_fp8(90) is False
        torch.library.register_fake("acme_ops::" + torch.ops.acme_ops.norm.__name__)(lambda: None)
        for call in (forward, torch.ops.acme_ops.norm, torch.ops.acme_cuda.rope.default):
            with pytest.raises(Unsupported, match="in a CUDA extension"):
                call(torch.ones(1, device="cuda"))
    assert not hasattr(torch.ops.acme_ops, "norm")
    with pytest.raises(ModuleNotFoundError):
        import acme_cuda  # noqa: F401


def test_what_a_module_does_with_an_extension_at_import_needs_no_call():
    with emulate(extensions=["acme_cuda"]):
        import acme_cuda
        from acme_cuda import Layer, formats

        class Mine(Layer):
            def cast(self, to: formats.Format | None, among: list[Layer[int]]) -> int | Layer: ...

        bits = {formats.int4: 4, formats.int8: 8}
        assert bits[acme_cuda.formats.int4] == copy.deepcopy(bits)[formats.int4] == 4
        assert typing.get_args(typing.get_type_hints(Mine.cast)["to"])[0] is formats.Format
        assert issubclass(Mine, Layer)
        assert not isinstance(3, Layer)
        assert not hasattr(Mine, "anything")
        for use in (Mine, formats.int4.size, lambda: list(formats.ALL), lambda: formats.BITS * 2):
            with pytest.raises(Unsupported, match=r"acme_cuda\..* is in a CUDA extension"):
                use()


def test_an_op_has_every_overload_and_none_can_be_called():
    with emulate(extensions=["torch.ops.acme_ops"]):
        op = torch.ops.acme_ops.pack
        table = {op: "any", op.default: "new"}
        table |= {op.out: "into", op.Tensor: "other"}
        assert [table[each] for each in (op, op.default, op.out)] == ["any", "new", "into"]
        torch.library.register_fake(op.out)(lambda: None)
        for call in table:
            with pytest.raises(Unsupported, match=r"acme_ops\.pack is in a CUDA extension"):
                call(torch.ones(1), scale=2)
    assert not hasattr(torch.ops.acme_ops, "pack")


def test_a_project_may_define_an_op_of_its_own_beside_the_stand_ins():
    with emulate(extensions="torch.ops.acme_own"), emulate(extensions="torch.ops.acme_own"):
        library = torch.library.Library("acme_own", "FRAGMENT")
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CPU")
        assert torch.ops.acme_own.twice(torch.ones(1)) == 2
        library._destroy()  # Or a dead handle stays in torch.ops, on which Inductor's import fails.
