"""A reference's random draws and its writes, under torch.compile."""

import ctypes
import functools

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from opstrata.core import direct_register_custom_op, op, register_custom_op

# It has the default backend's partitioner, and needs no C++ compiler.
BACKEND = "aot_eager_decomp_partition"


def noise(x: Tensor) -> Tensor:
    return torch.rand_like(x)


def with_own_fake(name):
    def reference(x: Tensor) -> Tensor:
        return torch.rand_like(x) * float(x.sum())

    f = op(name)(reference)
    f.register_fake(lambda x: torch.empty_like(x))
    return f


def in_place(name):
    @op(name, mutates_args=["x"])
    def fill(x: Tensor) -> None:
        x.uniform_()

    def draw(x):
        out = x * 0
        fill(out)
        return out

    return draw


def nested(name):
    inner = op(f"{name}_inner")(noise)

    @op(name)
    def outer(x: Tensor) -> Tensor:
        return inner(x) + 1

    return outer


def tagged_and_opaque(name):
    tags = [torch.Tag.nondeterministic_seeded]
    direct_register_custom_op(name, noise, fake_impl=lambda x: torch.empty_like(x), tags=tags)
    return getattr(torch.ops, name.partition("::")[0]).f


@pytest.mark.parametrize(
    "make", [lambda name: op(name)(noise), with_own_fake, in_place, nested, tagged_and_opaque]
)
def test_two_calls_of_a_random_op_give_two_draws(ns, make):
    f = make(f"{ns}::f")
    compiled = torch.compile(lambda x, w: (f(x) * w, f(x) * w), backend=BACKEND, fullgraph=True)
    assert not torch.equal(*compiled(torch.ones(8), torch.ones(8, requires_grad=True)))


def test_a_checkpoint_recomputes_the_same_draw(ns):
    f, weight = op(f"{ns}::f")(noise), torch.ones(8, requires_grad=True)

    def model(x, weight):
        return checkpoint(lambda x, weight: f(x) * weight, x, weight, use_reentrant=False)

    drawn = torch.compile(model, backend=BACKEND, fullgraph=True)(torch.ones(8), weight)
    drawn.sum().backward()
    assert torch.equal(weight.grad, drawn)


def test_two_calls_of_a_pure_op_are_still_merged(ns):
    calls = []

    @register_custom_op(op_name=f"{ns}::f", out_shape=0)
    def f(x: Tensor) -> Tensor:
        calls.append(x)
        return x + 1

    compiled = torch.compile(lambda x, w: (f(x) * w, f(x) / w), backend=BACKEND)
    compiled(torch.ones(8), torch.ones(8, requires_grad=True))
    assert len(calls) == 1


WRITES = {
    "plainly": lambda cache, x: cache.add_(x),
    "through a view": lambda cache, x: cache[1:].zero_(),
    "through data": lambda cache, x: cache.data.mul_(2),
    "as out": lambda cache, x: torch.add(x, x, out=cache),
    "by a cast that copies nothing": lambda cache, x: cache.float().add_(1),
    "before it reads a value": lambda cache, x: cache.fill_(1).sum().item(),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_undeclared_write_in_a_reference_is_refused(ns, write, dynamic):
    @op(f"{ns}::f", mutates_args=["x"])
    def f(x: Tensor, cache: Tensor) -> None:
        WRITES[write](cache, x)

    compiled = torch.compile(lambda *args: f(*args), backend="aot_eager", dynamic=dynamic)
    with pytest.raises(Exception, match=f"{ns}::f writes to 'cache'.*mutates_args"):
        compiled(torch.ones(3), torch.zeros(3))


def test_a_reference_may_write_to_copies_reshape_views_and_be_called_in_place(ns):
    @op(f"{ns}::f", mutates_args=["out"])
    def f(x: Tensor, out: Tensor) -> None:
        if len(x) > 100:  # This must not become a guard of the graph.
            out.zero_()
        out.copy_(x[None].squeeze_(0).clone().add_(1))

    compiled = torch.compile(lambda x: f(x, x), backend="aot_eager", dynamic=True)
    for size in (3, 200):
        x = torch.zeros(size)
        with torch.compiler.set_stance("default" if size == 3 else "fail_on_recompile"):
            compiled(x)
        assert x.tolist() == [1] * size


def test_a_table_that_the_reference_keeps_stays_real(ns):
    table = functools.cache(lambda count: torch.arange(float(count)))

    @op(f"{ns}::f", mutates_args=["x"])
    def f(x: Tensor) -> None:
        x.add_(table(len(x)))

    x = torch.ones(3)
    torch.compile(lambda x: f(x), backend="aot_eager", fullgraph=True)(x)
    assert (x.tolist(), type(table(3))) == ([1, 2, 3], Tensor)


def test_a_reference_that_uses_addresses_is_not_given_null_ones(ns):
    @op(f"{ns}::f", mutates_args=["out"])
    def f(x: Tensor, out: Tensor) -> None:
        assert out.data_ptr() or addresses.append(0)
        ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)

    out, addresses = torch.zeros(2), []
    torch.compile(lambda x, out: f(x, out), backend="aot_eager")(torch.ones(2), out)
    assert (out.tolist(), addresses) == ([1, 1], [])


def test_two_draws_from_a_constant_differ(ns):
    f = op(f"{ns}::f")(noise)

    def model(x):
        constant = torch.tensor([1.0])
        return x * (f(constant) - f(constant))

    assert torch.compile(model, backend=BACKEND)(torch.ones(1, requires_grad=True)).item() != 0
