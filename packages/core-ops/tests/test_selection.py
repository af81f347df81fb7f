import asyncio
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from torch import Tensor

from opstrata.core import Declined, Op, Priority, get_op, observe_calls, op, registered_ops
from opstrata.platforms import Requirement, use_platform


@dataclass(frozen=True)
class Only:
    """Core knows formats only by this one method."""

    dtype: torch.dtype

    def rejects(self, arguments):
        return None if arguments["x"].dtype == self.dtype else f"x is not {self.dtype}"


@pytest.fixture
def f(ns):
    """Each kernel returns its own number."""

    @op(f"{ns}::f")
    def f(x: Tensor, level: int = 0) -> Tensor:
        return torch.zeros_like(x)

    def add(name, number, **options):
        f.kernel(name, **options)(lambda x, level=0: torch.full_like(x, number))

    add("portable", 1, when=lambda x, level: level >= 0 or Declined("level is negative"))
    add("half", 2, formats=[Only(torch.half)], priority=Priority.PERFORMANT)
    add("long", 3, when=lambda x, level: len(x) > 4, priority=Priority.SPECIALIZED)
    add("hopper", 4, platform=Requirement("cuda", min_arch=(9, 0)), priority=Priority.PLUGIN)
    return f


NUMBERS = {"reference": 0, "portable": 1, "half": 2, "long": 3, "hopper": 4}
ONE = torch.ones(1)


def served(f, *args):
    """The kernel that ran, which must be the same on every route and be what `explain` says."""
    results = {call(*args)[0].item() for call in (f, f, f.overload)}
    assert results == {NUMBERS[f.explain(*args).selected]}
    return f.explain(*args).selected


def test_the_highest_priority_that_can_serve_wins(f):
    for _ in range(2):
        assert served(f, ONE) == "portable"
        assert served(f, ONE.half()) == "half"
        assert served(f, torch.ones(5).half()) == "long"
        assert served(f, ONE, -1) == "reference"


def test_selection_follows_the_platform_after_a_warm_call(f):
    assert served(f, ONE) == "portable"
    with use_platform("h100"):
        assert served(f, ONE) == "hopper"
    with use_platform("a100"):
        assert served(f, ONE) == "portable"


def test_a_tie_goes_by_name_and_a_late_kernel_is_noticed(f):
    assert served(f, ONE) == "portable"
    f.kernel("able")(lambda x, level: x * 9)
    assert f(ONE).item() == 9
    assert f.explain(ONE).reasons["portable"] == "same priority, and later by name"


def test_the_reference_comes_last_even_below_its_priority(f):
    f.kernel("humble", priority=-5)(lambda x, level: x * 9)
    assert f(ONE, -1).item() == 9


def test_explain_gives_each_loser_its_reason(f):
    text = str(f.explain(ONE, -1))
    for part in ("reference, by priority", "level is negative", "x is not torch.float16", "cuda"):
        assert part in text


def test_use_nests_restores_and_beats_the_environment(f, monkeypatch):
    monkeypatch.setenv("OPSTRATA_KERNELS", f"other::op=x, {f.name}=reference")
    assert served(f, ONE.half()) == "reference"
    with f.use("portable"):
        with pytest.raises(ZeroDivisionError), f.use("half"):
            _ = served(f, ONE.half()) == "half" and 1 / 0
        assert served(f, ONE.half()) == "portable"
    assert served(f, ONE.half()) == "reference"


def test_use_is_local_to_its_thread(f):
    with f.use("reference"), ThreadPoolExecutor(1) as pool:
        assert served(f, ONE) == "reference"
        assert pool.submit(served, f, ONE).result() == "portable"
        assert served(f, ONE) == "reference"


def test_use_is_local_to_its_asyncio_task(f):
    async def task(kernel, turns):
        with f.use(kernel):
            for _ in range(turns):
                await asyncio.sleep(0)
            return served(f, ONE.half())

    async def main():
        return await asyncio.gather(task("portable", 1), task("reference", 3))

    assert asyncio.run(main()) == ["portable", "reference"]
    assert served(f, ONE.half()) == "half"


def test_a_task_that_outlives_a_use_block_follows_the_blocks_that_are_still_open(f):
    async def child():
        seen = []
        for _ in range(3):
            seen.append(served(f, ONE.half()))
            await asyncio.sleep(0)
        return seen

    async def main():
        with f.use("portable"):
            with f.use("reference"):
                task = asyncio.create_task(child())
                await asyncio.sleep(0)
            await asyncio.sleep(0)
        return await task

    assert asyncio.run(main()) == ["reference", "portable", "half"]


def test_use_reaches_a_graph_that_is_already_compiled(f):
    compiled = torch.compile(lambda x: f(x) + 10, backend="aot_eager", fullgraph=True)
    assert compiled(ONE).item() == 11
    with f.use("reference"), torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(ONE).item() == 10


@pytest.mark.parametrize(
    ("kernel", "reason"), [("half", "x is not"), ("long", "is false"), ("hopper", "cuda")]
)
def test_a_forced_kernel_that_cannot_serve_raises_and_says_why(f, kernel, reason):
    with f.use(kernel):
        assert f.explain(ONE).selected is None
        for _ in range(2):
            with pytest.raises(RuntimeError, match=f"forces the kernel '{kernel}'.*{reason}"):
                f(ONE)


def test_a_misspelt_kernel_gets_a_suggestion(f, monkeypatch):
    with pytest.raises(ValueError, match="Did you mean 'portable'"):
        f.use("portabel")
    monkeypatch.setenv("OPSTRATA_KERNELS", f"{f.name}=hlaf")
    with pytest.raises(ValueError, match=r"OPSTRATA_KERNELS.*Did you mean 'half'"):
        f(ONE)
    monkeypatch.setenv("OPSTRATA_KERNELS", "half")
    with pytest.raises(ValueError, match="namespace::op=kernel"):
        f(ONE)


def test_a_kernel_that_raises_is_not_retried(f):
    f.kernel("broken", priority=999)(lambda x, level: 1 / 0)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            f(ONE)


@pytest.mark.parametrize(
    "kernel", [lambda x: x, lambda x, other=0: x, lambda x, level=1: x, lambda *args: args]
)
def test_a_kernel_with_other_parameters_is_refused_at_registration(f, kernel):
    with pytest.raises(ValueError, match=r"must take \(x, level=0\)"):
        f.kernel("wrong")(kernel)
    assert "wrong" not in f.kernels


@pytest.mark.parametrize(
    "options", [{"platform": "cuda"}, {"formats": [torch.half]}, {"when": True}, {"priority": "1"}]
)
def test_a_wrong_option_is_named(f, options):
    with pytest.raises(TypeError, match=f"{next(iter(options))} must be"):
        f.kernel("wrong", **options)


def test_results_are_fresh_and_contiguous(ns):
    @op(f"{ns}::f")
    def f(x: Tensor) -> tuple[Tensor, Tensor]:
        return x, x.T

    x = torch.arange(6.0).view(2, 3)
    for _ in range(2):
        same, transposed = f(x)
        assert torch.equal(transposed, x.T)
        assert transposed.is_contiguous()
        assert len({t.data_ptr() for t in (x, same, transposed)}) == 3


def test_an_op_s_own_fake_lifts_the_contiguous_rule(ns):
    @op(f"{ns}::f")
    def f(x: Tensor) -> Tensor:
        return x.T + 1

    f.register_fake(lambda x: torch.empty_like(x.T))
    assert f(torch.ones(2, 3)).stride() == f(torch.ones(2, 3, device="meta")).stride() == (1, 3)


def test_ops_are_found_by_name_and_copies_are_the_op_itself(f):
    assert get_op(f.name) is f is copy.deepcopy(f)
    assert [isinstance(each, Op) for each in (f, f.reference, f.name)] == [True, False, False]
    assert f in registered_ops()
    with pytest.raises(KeyError, match="Did you mean"):
        get_op(f.name + "x")


def test_an_op_pickles_by_name(ns, write_module):
    f = write_module(ns, f"@op('{ns}::f')\ndef f(x: Tensor) -> Tensor: return x + 1").f
    assert pickle.loads(pickle.dumps(f)) is f


def test_an_observer_sees_each_call_once_and_none_afterwards(f):
    seen = []
    served(f, ONE)
    with observe_calls(lambda name, arguments: seen.append((name, arguments["level"]))):
        f(ONE), f(ONE, level=2), f.overload(ONE, -1)
    f(ONE)
    assert seen == [(f.name, 0), (f.name, 2), (f.name, -1)]


def test_a_kernel_s_view_of_an_input_is_copied(f):
    f.kernel("view", priority=999)(lambda x, level: x.view(-1))
    x = torch.ones(2)
    for _ in range(3):
        f(x).add_(1)
    assert x.tolist() == [1, 1]
