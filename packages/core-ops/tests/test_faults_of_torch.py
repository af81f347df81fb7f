"""The fault that each workaround is for, shown with an op of torch's own making.

A test here fails once torch has mended its fault. Then give the workaround an upper version, or
delete it. That they fail beside ops of ours also shows that a workaround leaves other graphs alone.
"""

import pytest
import torch
from torch import Tensor
from torch._dynamo.testing import CompileCounter
from torch._inductor.codecache import compiled_fx_graph_hash

from opstrata.core._compiler.loading import WORKAROUNDS


@pytest.fixture
def define(ns):
    libraries = []

    def define(body, mutates=(), fake=lambda *args: None, tags=()):
        for library in libraries:
            library._destroy()
        libraries[:] = [torch.library.Library(ns, "FRAGMENT")]
        libraries[0].define("f" + torch.library.infer_schema(body, mutates_args=mutates), tags=tags)
        libraries[0].impl("f", body, "CPU")
        torch.library.register_fake(f"{ns}::f", fake, lib=libraries[0])
        return getattr(torch.ops, ns).f.default

    return define


def write(keys: Tensor, values: Tensor) -> None:
    keys[0], values[0] = 1, 7


def shift(source: Tensor, target: Tensor) -> None:
    for index in range(1, len(target)):
        target[index] = source[index - 1]


def noise(x: Tensor) -> Tensor:
    return torch.rand_like(x)


def test_each_workaround_has_its_test():
    assert [name for name in WORKAROUNDS if f"test_{name}" not in globals()] == []


def test_stale_caches(define, ns):
    def key_with(backward):
        f = define(noise, fake=torch.empty_like)
        with torch.library._scoped_library(ns, "FRAGMENT") as library:
            torch.library.register_autograd(f, backward, lib=library)
            module = torch.fx.symbolic_trace(lambda x: f(x))
            return compiled_fx_graph_hash(module, [torch.ones(1)], {}, [])[0]

    assert key_with(lambda ctx, grad: grad) == key_with(lambda ctx, grad: 2 * grad)


def test_stale_frames(define, ns):
    f = define(noise, fake=torch.empty_like)
    compiled = torch.compile(lambda x: x + f(x).numel(), backend="eager")
    compiled(torch.zeros(2))
    torch.library.register_fake(f, lambda x: x.new_empty(5), allow_override=True)
    assert compiled(torch.zeros(2)).tolist() == [2, 2]


def test_lost_offsets(define):
    f, pool = define(write, ["keys", "values"]), torch.zeros(2, 2, 3, 4)
    torch.compile(lambda cache: f(cache[0], cache[1]), dynamic=True)(pool)
    assert pool[:, 0, 0, 0].tolist() != [1, 7]


def test_doubled_offsets(define):
    f, pool = define(write, ["keys", "values"]), torch.zeros(4, 2, 3)
    torch.compile(lambda cache: f(cache[0], cache[1]))(pool[1])
    assert (pool[1, :, 0].tolist() != [1, 7]) == (torch.__version__ < "2.13")


def test_moved_inputs(define):
    f, pool = define(write, ["keys", "values"]), torch.zeros(3, 2, 3)
    compiled = torch.compile(lambda pool, values: f(pool[0, 0], values))
    for layer in range(3):
        compiled(pool, pool[layer, 1])
    assert pool[:, 1, 0].tolist() != [7, 7, 7]


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="torch has mended this case of it")
def test_removed_copies(define):
    f, x = define(shift, ["target"]), torch.arange(4.0)
    torch.compile(lambda x: f(x.clone(), x))(x)
    assert x.tolist() != [0, 0, 1, 2]


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="it is left only for a tag that comes late")
def test_merged_draws(define):
    f = define(noise, fake=torch.empty_like, tags=[torch.Tag.nondeterministic_seeded])
    compiled = torch.compile(
        lambda x, w: (f(x) * w, f(x) * w), backend="aot_eager_decomp_partition"
    )
    assert torch.equal(*compiled(torch.ones(4), torch.ones(4, requires_grad=True)))


def test_changing_floats(define):
    def scale(x: Tensor, factor: float) -> Tensor:
        return x * factor

    f, counter = define(scale, fake=lambda x, factor: torch.empty_like(x)), CompileCounter()
    compiled = torch.compile(lambda x, factor: f(x, factor), backend=counter)
    for step in range(5):
        compiled(torch.ones(1), 0.5 + step)
    assert counter.frame_count == 5
