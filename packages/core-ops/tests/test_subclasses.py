"""An @op serves tensor subclasses in inference, as it does when a gradient is needed."""

import pytest
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_map_only

from opstrata.core import op


class Wrapper(Tensor):
    """Knows only the ops of these namespaces."""

    namespaces = ("aten",)

    def __new__(cls, inner):
        wrapper = Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if cls.namespaces and func.namespace not in cls.namespaces:
            return NotImplemented
        args, kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        return tree_map_only(Tensor, cls, func(*args, **kwargs))


class KnowsAll(Wrapper):
    namespaces = ()


@pytest.fixture
def ops(ns):
    @op(f"{ns}::double")
    def double(x: Tensor) -> Tensor:
        return x * 2

    @op(f"{ns}::add_one", mutates_args=["x"])
    def add_one(x: Tensor) -> None:
        x.add_(1)

    return double, add_one


@pytest.fixture(scope="module")
def mesh():
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_reference_serves_a_dtensor(ops, mesh, mode):
    double, add_one = ops
    with mode():
        x = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
        for _ in range(2):
            add_one(x)
        got = double(x)
    assert (got.placements, got.to_local().tolist()) == ((Shard(0),), [6, 6])


def test_a_compiled_call_takes_a_dtensor(ops, mesh):
    compiled = torch.compile(lambda x: ops[0](x) + 1, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert compiled(DTensor.from_local(torch.ones(2), mesh)).to_local().tolist() == [3, 3]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("kind", "kernel", "value"), [(Wrapper, "reference", 2), (KnowsAll, "k", 9)]
)
def test_only_a_subclass_that_cannot_take_the_op_gets_the_reference(ops, mode, kind, kernel, value):
    double, _ = ops
    double.kernel("k")(lambda x: x * 9)
    with mode():
        x = kind(torch.ones(1))
        assert [double(x).inner.item() for _ in range(2)] == [value, value]
        assert double.explain(x).selected == kernel


def test_a_kernel_that_raises_under_a_subclass_is_not_retried(ops):
    double, _ = ops
    double.kernel("broken")(lambda x: 1 / 0)
    with torch.no_grad(), pytest.raises(ZeroDivisionError):
        double(KnowsAll(torch.ones(1)))
