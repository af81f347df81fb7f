"""A replayed launch hands the driver exactly what Triton's own route would."""

import contextlib
import gc
import itertools
import weakref
from unittest import mock

import pytest
import torch
import triton
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from opstrata import kernels
from opstrata.bench._timing import launches
from opstrata.core import Op
from opstrata.emulator import emulate
from opstrata.emulator._triton.launcher import Launcher
from opstrata.kernels import _torch_private
from opstrata.kernels._launching import Gpu
from opstrata.platforms import get_platform, use_platform
from opstrata.signatures import get_input_generator, get_standard_shapes

OPS = {name: op for name, op in vars(kernels).items() if isinstance(op, Op)}


@pytest.fixture
def handed():
    """Lists what each binary's launcher is given, and runs nothing."""
    calls = []

    def note(launcher, *arguments):
        calls.append((launcher, torch.cuda.current_device(), *arguments))

    with mock.patch.object(Launcher, "__call__", note):
        yield calls


def described(calls, arguments, results):
    """With each tensor as the argument or the result that it is, or else as its layout."""
    known = [*tree_leaves(arguments), *tree_leaves(results)]

    def describe(value):
        if torch.is_tensor(value):
            role = next((at for at, each in enumerate(known) if each is value), "workspace")
            return role, value.shape, value.stride(), value.dtype, value.device
        return value.get() if hasattr(value, "extras") else (type(value), value)

    return [list(map(describe, call)) for call in calls]


def launch(name, arguments, handed):
    """What the driver was handed, and whether that took Triton's own route."""
    handed.clear()
    with mock.patch.object(Gpu, "launch", autospec=True, side_effect=Gpu.launch) as own_route:
        results = OPS[name].kernels["triton"].function(**arguments)
    assert handed
    return described(handed, arguments, results), own_route.called


def by_tritons_route(name, arguments, handed):
    with use_platform(get_platform("cuda")):  # Entering it forgets every recording.
        found, took_own_route = launch(name, arguments, handed)
    assert took_own_route
    return found


def example(name, device="cuda", shape=0):
    inputs = get_input_generator("opstrata", name, torch.bfloat16, {}, device=device)
    return OPS[name].bind(**inputs.generate(**get_standard_shapes("opstrata", name)[shape]))


def misaligned(tensor):
    room = tensor.new_empty(tensor.untyped_storage().nbytes() // tensor.itemsize + 1)
    return room.as_strided(tensor.shape, tensor.stride(), 1)


def padded(tensor):
    return tensor.new_empty(*tensor.shape, 2)[..., 0]


def variations(name):
    """Calls that differ in one way each, and must not be mistaken for one another."""
    plain = example(name)
    yield plain
    yield example(name, shape=1)
    tensors = [key for key, value in plain.items() if torch.is_tensor(value)]
    for key in dict.fromkeys([tensors[0], tensors[-1]]):
        yield {**plain, key: misaligned(plain[key])}
        yield {**plain, key: padded(plain[key])}
    for key in plain.keys() & {"eps", "scale", "temperature"} - set(tensors):
        yield {**plain, key: 0.375}
    if plain.get("bias") is not None:
        yield {**plain, "bias": None}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("gpu", ["h100", "mi300x"])
@pytest.mark.parametrize("name", OPS)
def test_each_replay_is_what_triton_would_launch(name, gpu, handed):
    with emulate(gpu):
        calls = list(variations(name))
        expected = [by_tritons_route(name, each, handed) for each in calls]
        for each in calls * 2:
            launch(name, each, handed)
        assert [launch(name, each, handed) for each in calls] == [(e, False) for e in expected]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", OPS)
def test_each_replay_is_the_same_with_torchs_guards_and_allocator(name):
    """On the emulator that allocator is a stand-in, so this uses the CPU's."""
    handed = []
    note = staticmethod(lambda *call: handed.append(call))
    with (
        use_platform("h100"),
        mock.patch.object(launches._EmptyBinary, "run", note),
        launches._launching_nothing(),
    ):
        plain = example(name, "cpu")
        tensors = [key for key, value in plain.items() if torch.is_tensor(value)]
        for key, change in itertools.product(tensors, (misaligned, padded)):
            changed = {**plain, key: change(plain[key])}
            OPS[name].kernels["triton"].function(**changed)  # A build launches nothing.
            OPS[name].kernels["triton"].function(**plain)
            expected = by_tritons_route(name, changed, handed)
            for each in (plain, plain, changed):
                launch(name, each, handed)
            assert launch(name, changed, handed) == (expected, False)


def test_a_recording_keeps_its_binary_loaded():
    from opstrata.kernels._norm.triton_kernel import rms_norm_kernel

    with use_platform("h100"), launches._launching_nothing():
        rms_norm_kernel.device_caches.clear()
        for _ in range(3):
            kernels.rms_norm.kernels["triton"].function(**example("rms_norm", "cpu"))
        (binary,) = map(weakref.ref, rms_norm_kernel.device_caches[launches._DEVICE][0].values())
        rms_norm_kernel.device_caches.clear()
        gc.collect()
        assert binary() is not None


def test_a_replay_takes_new_tensors_and_computes_the_same():
    with emulate("h100"):
        weight = torch.rand(64, device="cuda")
        inputs = torch.randn(4, 3, 64, device="cuda")
        found = torch.stack([kernels.rms_norm(x, weight) for x in inputs])
        torch.testing.assert_close(found, kernels.rms_norm.reference(inputs, weight))
        with pytest.raises(ValueError, match="weight must have shape"):
            kernels.rms_norm(inputs[0], weight[1:])


def test_shapes_with_as_many_elements_are_not_mistaken_for_each_other():
    with emulate("h100"):
        values = torch.randn(96, device="cuda")
        for shape in [(2, 48), (4, 24), (96,), (2, 2, 24)] * 3:
            x = values.view(shape)
            torch.testing.assert_close(kernels.softmax(x), x.softmax(-1))


def test_a_tensor_that_was_given_twice_is_not_mistaken_for_the_other():
    with emulate("h100"):
        x, residual, weight = (torch.randn(size, device="cuda") for size in [(2, 8), (2, 8), 8])
        for _ in range(3):
            kernels.fused_add_rms_norm(x, x, weight)
        assert torch.equal(kernels.fused_add_rms_norm(x, residual, weight)[1], x + residual)


class Allocating(TorchFunctionMode):
    """Lists the new tensors, each of which it first gives to `change`."""

    def __init__(self, change=lambda tensor: tensor):
        self.made, self._change = [], change

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func not in (torch.empty_strided, torch.Tensor.new_empty):
            return result
        self.made.append(self._change(result))
        return self.made[-1]


@pytest.mark.parametrize("can_tell", [True, False])
@pytest.mark.parametrize("gpu", ["h100", "mi300x"])
def test_a_function_mode_sees_what_a_replay_allocates(gpu, can_tell, handed):
    assert _torch_private._sees_function_modes()
    with (
        emulate(gpu),
        mock.patch.object(_torch_private, "_sees_function_modes", return_value=can_tell),
    ):
        arguments = example("apply_penalties")
        expected, _, _ = (launch("apply_penalties", arguments, handed)[0] for _ in range(3))
        with Allocating() as mode:
            assert launch("apply_penalties", arguments, handed) == (expected, False)
        launched = {id(value) for call in handed for value in call if torch.is_tensor(value)}
        result, workspace = mode.made
        assert launched - set(map(id, arguments.values())) == {id(result), id(workspace)}


def test_a_tensor_that_a_function_mode_misaligns_gets_its_own_binary(handed):
    with emulate("h100"):
        arguments = example("rms_norm")
        with Allocating(misaligned):
            expected = by_tritons_route("rms_norm", arguments, handed)
        assert [launch("rms_norm", arguments, handed)[1] for _ in range(3)] == [True, True, False]
        with Allocating(misaligned):
            assert launch("rms_norm", arguments, handed) == (expected, True)


@pytest.mark.sampled(r"\[sample")
@pytest.mark.parametrize("name", OPS)
def test_a_misaligned_tensor_is_replayed_just_if_triton_has_the_same_binaries_for_it(name, handed):
    with emulate("h100"):
        plain = example(name)
        for key in [key for key, value in plain.items() if torch.is_tensor(value)]:
            changed = {**plain, key: misaligned(plain[key])}
            usual, expected = (by_tritons_route(name, each, handed) for each in (plain, changed))
            has_other_binaries = [call[0] for call in usual] != [call[0] for call in expected]
            launch(name, plain, handed), launch(name, plain, handed)
            assert launch(name, changed, handed) == (expected, has_other_binaries), key


def test_a_replay_follows_the_device_and_the_stream(handed):
    with emulate("h100", devices=2):
        first, second = example("rms_norm"), example("rms_norm", "cuda:1")
        stream = torch.cuda.Stream()
        situations = [
            (first, contextlib.nullcontext),
            (second, contextlib.nullcontext),
            (second, lambda: torch.cuda.device(1)),
            (first, lambda: torch.cuda.stream(stream)),
        ]

        def in_each(route):
            found = []
            for arguments, context in situations:
                with context():
                    found.append(route("rms_norm", arguments, handed))
            return found

        expected = in_each(by_tritons_route)
        in_each(launch), in_each(launch)
        assert in_each(launch) == list(zip(expected, [False, True, False, False], strict=True))


def test_on_amd_a_tensor_in_a_large_storage_gets_its_own_binary(handed):
    with emulate("mi300x"):
        small = example("rms_norm")
        pool = torch.empty(2**30 + 8, dtype=torch.bfloat16, device="cuda")
        large = {**small, "weight": pool[: len(small["weight"])]}
        expected = [by_tritons_route("rms_norm", each, handed) for each in (small, large)]
        assert expected[0] != expected[1]
        for _ in range(3):
            assert [launch("rms_norm", each, handed)[0] for each in (small, large)] == expected


@pytest.mark.parametrize(
    "change", ["enter hook", "exit hook", "pre-run hook", "debug", "a replaced run", "release"]
)
def test_triton_keeps_its_own_route_when_that_has_more_to_do(change, handed):
    from opstrata.kernels._norm.triton_kernel import rms_norm_kernel

    settings, function = triton.knobs.runtime, triton.JITFunction
    with emulate("h100"), contextlib.ExitStack() as stack:
        arguments, run = example("rms_norm"), function.run
        assert [launch("rms_norm", arguments, handed)[1] for _ in range(3)] == [True, True, False]
        hooks = {
            "enter hook": settings.launch_enter_hook.calls,
            "exit hook": settings.launch_exit_hook.calls,
            "pre-run hook": rms_norm_kernel.pre_run_hooks,
        }
        if change in hooks:
            hooks[change].append(lambda *args, **kwargs: None)
            stack.callback(hooks[change].pop)
        elif change == "debug":
            stack.enter_context(mock.patch.object(settings, "debug", True))
        elif change == "release":
            stack.enter_context(mock.patch.object(triton, "__version__", "3.10.0"))
            stack.enter_context(use_platform("h100"))
        else:
            stack.enter_context(mock.patch.object(function, "run", lambda *a, **k: run(*a, **k)))
        assert [launch("rms_norm", arguments, handed)[1] for _ in range(3)] == [True] * 3


@pytest.mark.parametrize("has_guards", [True, False])
def test_a_layout_is_told_from_another_with_or_without_torchs_guards(has_guards):
    assert _torch_private._guards_see_layouts()
    x = torch.empty(4, 4)
    with mock.patch.object(_torch_private, "_guards_see_layouts", return_value=has_guards):
        fits = _torch_private.layout_check([x])
    assert [fits(each) for each in (x.clone(), x.T, x[1:], x.int())] == [True, False, False, False]


@pytest.mark.exhaustive
def test_the_benchmark_covers_every_op_and_leaves_triton_as_it_was():
    before = triton.runtime.driver._active, triton.knobs.runtime.jit_cache_hook
    with mock.patch.object(launches, "undisturbed_rounds", return_value=([[3.0], [2.0]], False)):
        costs = {cost.op: cost for cost in launches.measure_launches()}
    assert costs.keys() == OPS.keys()
    assert (costs["rms_norm"].ratio, costs["paged_attention"].ratio) == (1.5, 0.75)
    assert (triton.runtime.driver._active, triton.knobs.runtime.jit_cache_hook) == before
