"""The faults of the usual registration helper, each with its right outcome."""

import functools
import gc
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor

from opstrata.core import direct_register_custom_op, op, register_custom_op


def double(x: Tensor) -> Tensor:
    return x * 2


def triple(x: Tensor) -> Tensor:
    return x * 3


def like(x):
    return torch.empty_like(x)


def in_torch(ns, name="f"):
    return getattr(getattr(torch.ops, ns), name)


ONE = torch.ones(1)


def test_an_op_lands_in_the_opstrata_namespace_by_default(ns):
    direct_register_custom_op(ns, double, fake_impl=like)
    assert in_torch("opstrata", ns)(ONE).item() == 2


def test_target_lib_gives_the_namespace_and_the_op_outlives_it(ns):
    library = torch.library.Library(ns, "FRAGMENT")
    direct_register_custom_op("f", double, [], like, library)
    handle = in_torch(ns).default
    del library
    gc.collect()
    assert handle(ONE).item() == in_torch(ns)(ONE).item() == 2


def test_a_name_and_a_library_that_disagree_are_refused(ns):
    with pytest.raises(ValueError, match="target_lib has the namespace"):
        direct_register_custom_op("a::f", double, target_lib=torch.library.Library(ns, "FRAGMENT"))


def test_dispatch_key_narrows_the_body_and_tags_reach_torch(ns):
    tags = (torch.Tag.needs_fixed_stride_order,)
    direct_register_custom_op(f"{ns}::f", double, dispatch_key="CUDA", tags=tags)
    assert tags[0] in in_torch(ns).default.tags
    with pytest.raises(NotImplementedError, match="CPU"):
        in_torch(ns)(ONE)


@pytest.mark.parametrize("name", ["", "a b", "a::b::c", "1x", None])
def test_a_malformed_name_is_refused(name):
    with pytest.raises(ValueError, match="is not an op name"):
        direct_register_custom_op(name, double)


def test_a_name_that_torch_ops_would_hide_is_refused(ns):
    with pytest.raises(ValueError, match="choose another name"):
        direct_register_custom_op(f"{ns}::name", double)


def test_another_body_under_a_taken_name_names_both_places(ns):
    direct_register_custom_op(f"{ns}::f", double)
    with pytest.raises(ValueError, match=r"double \(.*py:\d+\).*triple \(.*py:\d+\)"):
        direct_register_custom_op(f"{ns}::f", triple)
    assert in_torch(ns)(ONE).item() == 2


def test_a_name_that_was_defined_through_torch_is_refused(ns):
    library = torch.library.Library(ns, "FRAGMENT")
    library.define("f(Tensor x) -> Tensor")
    with pytest.raises(ValueError, match="already defined outside opstrata"):
        direct_register_custom_op(f"{ns}::f", double)


@pytest.mark.parametrize("decorator", ["op(NAME)", "register_custom_op(op_name=NAME, out_shape=0)"])
def test_a_reload_gives_old_handles_the_new_body_and_schema(ns, write_module, decorator):
    head = f"NAME = '{ns}::f'\n@{decorator}\n"
    held = write_module(ns, head + "def f(x: Tensor) -> Tensor: return x + 1").f
    handle = in_torch(ns).default
    compiled = torch.compile(lambda x: held(x), backend="aot_eager", fullgraph=True)
    assert [f(ONE).item() for f in (held, held, handle, compiled)] == [2] * 4

    write_module(ns, head + "def f(x: Tensor) -> Tensor: return x + 2")
    assert [f(ONE).item() for f in (held, handle, compiled)] == [3] * 3

    write_module(ns, head + "def f(x: Tensor, n: int = 3) -> Tensor: return x + n")
    gc.collect()
    assert [f(ONE).item() for f in (held, handle, compiled, in_torch(ns))] == [4] * 4
    assert held(ONE, 5).item() == 6


def test_one_file_under_a_second_import_path_does_nothing(ns, write_module):
    source = f"""
        CALLS = []
        @register_custom_op(op_name="{ns}::f", out_shape=0)
        def f(x: Tensor) -> Tensor:
            CALLS.append(1)
            return x + 1
    """
    first = write_module(f"{ns}_a", source)
    second = runpy.run_path(first.__file__, run_name="elsewhere")
    assert second["f"](ONE).item() == 2
    assert (first.CALLS, second["CALLS"]) == ([1], [])
    with pytest.raises(ValueError, match=f"{ns}_a.f.*{ns}_b.f"):
        write_module(f"{ns}_b", source)  # The same text, whose helpers may be any others.


def test_two_files_that_are_loaded_under_one_name_clash(ns, write_module):
    source = "def f(x: Tensor) -> Tensor: return x\nif __name__ == 'plugin': op('{}::f')(f)"
    first, second = (write_module(f"{ns}_{n}", source.format(ns)).__file__ for n in "ab")
    runpy.run_path(first, run_name="plugin")
    with pytest.raises(ValueError, match="already registered"):
        runpy.run_path(second, run_name="plugin")


def times(factor):
    def body(x: Tensor) -> Tensor:
        return x * factor

    return body


def multiplied(x: Tensor, factor: int = 1) -> Tensor:
    return x * factor


def scaled_by(factor):
    return functools.wraps(double)(lambda x: double(x) * factor / 2)


@pytest.mark.parametrize(
    "make", [times, scaled_by, lambda factor: functools.partial(multiplied, factor=factor)]
)
def test_a_factory_may_make_the_same_body_again_but_not_another(ns, make):
    def register(factor):
        return register_custom_op(make(factor), op_name=f"{ns}::f", out_shape=0)

    first = register(2)
    assert register(2) is first
    with pytest.raises(ValueError, match="already registered"):
        register(3)
    assert first(ONE).item() == 2


def test_a_second_lambda_or_def_cannot_take_a_kernels_name(ns, write_module):
    f = op(f"{ns}::f")(double)
    f.kernel("fast")(lambda x: x * 2)
    with pytest.raises(ValueError, match="the kernel 'fast'"):
        f.kernel("fast")(lambda x: x * 100)
    kernel = f"@get_op('{ns}::f').kernel('other')\ndef _(x): return x\n"
    with pytest.raises(ValueError, match="the kernel 'other'"):
        write_module(ns, kernel + kernel)


def test_a_cell_that_runs_again_replaces_what_a_factory_made(ns):
    scope = {"__name__": "notebook", "register": register_custom_op, "times": times}
    for factor in (2, 3):
        exec(f"f = register(times({factor}), op_name='{ns}::f', out_shape=0)", scope)
        assert scope["f"](ONE).item() == factor


def test_a_reloaded_module_may_register_later_from_a_function(ns, write_module):
    for step in (1, 2):
        source = f"""
            def f(x: Tensor) -> Tensor: return x + {step}
            def start(): return register_custom_op(f, op_name="{ns}::f", out_shape=0)
        """
        assert write_module(ns, source).start()(ONE).item() == 1 + step


@pytest.mark.parametrize("keyword_only", ["", "*, "])
@pytest.mark.parametrize(
    "name",
    ["_op_type", "_op_out", "self", "args", "kwargs", "type", "call", "keys", "name", "mode"],
)
def test_a_parameter_may_have_any_name(ns, write_module, name, keyword_only):
    source = f"""
        def body(x: Tensor, _op__run: Tensor, {keyword_only}{name}: float = 1.0) -> Tensor:
            return x + _op__run.add_(1) * {name}
        selecting = op("{ns}::f", mutates_args=["_op__run"])(body)
        opaque = register_custom_op(body, op_name="{ns}::g", mutates_args=["_op__run"], out_shape=0)
    """
    module = write_module(ns, source)
    for call in (module.selecting, module.opaque, in_torch(ns), in_torch(ns, "g")):
        for x in (ONE, torch.ones(1, requires_grad=True)):
            assert call(x, torch.zeros(1), **{name: 3.0}).item() == 4


def test_none_for_a_required_tensor_is_a_value_error_on_every_route(ns):
    @op(f"{ns}::f")
    def f(x: Tensor, weight: Tensor) -> Tensor:
        return x * weight

    for call in (f, f.overload, f.explain):
        for x in (ONE, torch.ones(1, requires_grad=True), ONE.to("meta")):
            with pytest.raises(ValueError, match=f"{ns}::f: weight must be a tensor, got None"):
                call(x, None)


def test_an_opaque_op_may_still_be_given_none_for_a_tensor(ns):
    @register_custom_op(op_name=f"{ns}::f", out_shape=0)
    def f(x: Tensor, bias: Tensor) -> Tensor:
        return x.view(-1).clone().view(x.shape) if bias is None else x + bias

    assert [f(ONE, None).item() for _ in range(2)] == [1, 1]


def test_a_failed_registration_leaves_nothing_and_a_retry_works(ns):
    with pytest.raises(ValueError, match=f"{ns}::f"):
        direct_register_custom_op(f"{ns}::f", double, dispatch_key="NoSuchBackend")
    assert not hasattr(getattr(torch.ops, ns), "f")
    direct_register_custom_op(f"{ns}::f", triple, dispatch_key="CPU")
    assert in_torch(ns)(ONE).item() == 3


@pytest.mark.parametrize("eager", [True, False])
def test_eight_threads_register_and_call_the_same_ops(ns, eager):
    barrier = threading.Barrier(8)

    def work(_):
        barrier.wait()
        options = {"out_shape": 0, "eager": eager}
        return [
            register_custom_op(double, op_name=f"{ns}::f{i}", **options)(ONE).item()
            for i in range(25)
        ]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [[2] * 25] * 8


def test_deferred_registration_may_happen_under_fullgraph(ns):
    f = register_custom_op(double, op_name=f"{ns}::f", out_shape="x", eager=False)
    assert not hasattr(getattr(torch.ops, ns), "f")
    assert torch.compile(lambda x: f(x) + 1, backend="aot_eager", fullgraph=True)(ONE).item() == 3


def test_the_bare_decorator_keeps_the_function_s_name_and_docstring():
    @register_custom_op
    def core_test_bare(x: Tensor) -> Tensor:
        """Doubles."""
        return x * 2

    assert (core_test_bare.__name__, core_test_bare.__doc__) == ("core_test_bare", "Doubles.")
    assert core_test_bare(x=ONE).item() == torch.ops.opstrata.core_test_bare(ONE).item() == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out_shape": 0, "fake_impl": like}, "not both"),
        ({"out_shape": "y"}, "out_shape='y' is not"),
        ({"out_shape": 3}, "out_shape=3 is not"),
        ({"mutates_args": ["xx"]}, "mutates_args names 'xx'.*Did you mean 'x'"),
    ],
)
def test_wrong_options_are_refused(ns, options, message):
    with pytest.raises(ValueError, match=f"{ns}::f.*{message}"):
        register_custom_op(double, op_name=f"{ns}::f", **options)


def test_an_op_with_no_fake_runs_eagerly_and_says_why_it_cannot_be_traced(ns):
    f = register_custom_op(double, op_name=f"{ns}::f")
    assert f(ONE).item() == 2
    with pytest.raises(Exception, match=f"{ns}::f returns a value but has no fake.*fake_impl"):
        torch.compile(lambda x: f(x), backend="aot_eager", fullgraph=True)(ONE)


def test_a_body_that_returns_the_wrong_thing_is_named(ns):
    @register_custom_op(op_name=f"{ns}::f", out_shape=0)
    def f(x: Tensor) -> Tensor:
        return None

    for _ in range(2):
        with pytest.raises(TypeError, match=f"{ns}::f is annotated to return"):
            f(ONE)


@pytest.mark.parametrize("register", [op, lambda name, **k: register_custom_op(op_name=name, **k)])
def test_a_write_through_raw_memory_is_seen_by_autograd(ns, register):
    @register(f"{ns}::f", mutates_args=["x"])
    def f(x: Tensor) -> None:
        x.data.add_(1)

    for call in (f, f, in_torch(ns)):
        weight, saved = torch.ones(1, requires_grad=True), torch.ones(1)
        loss = weight * saved
        call(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_gradient_through_an_opaque_op_raises_and_the_forward_pass_works(ns, backend):
    f = register_custom_op(double, op_name=f"{ns}::f", out_shape=0)

    def model(x):
        return f(x) + x

    run = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    for _ in range(2):
        out = run(torch.ones(1, requires_grad=True))
        assert out.item() == 3
        with pytest.raises(RuntimeError, match=f"{ns}::f has no backward"):
            out.backward()


def test_a_backward_registered_with_torch_is_used(ns):
    f = register_custom_op(double, op_name=f"{ns}::f", out_shape=0)
    torch.library.register_autograd(f"{ns}::f", lambda ctx, grad: grad * 7)
    x = torch.ones(1, requires_grad=True)
    f(x).backward()
    assert x.grad.item() == 7


def test_forty_parameters_keyword_only_scalars_and_string_annotations(ns, write_module):
    tensors = ", ".join(f"t{i}: 'torch.Tensor'" for i in range(38))
    source = f"""
        @register_custom_op(op_name="{ns}::f", out_shape="t37")
        def f({tensors}, *, scale: 'float', shift: 'Optional[int]' = None) -> 'Tensor':
            return (t0 + t37) * scale + (shift or 0)
    """
    f, args = write_module(ns, source).f, [torch.ones(1) for _ in range(38)]
    for call in (f, f, in_torch(ns)):
        assert call(*args, scale=3.0, shift=1).item() == 7


def test_an_op_may_mutate_an_optional_tensor_and_also_return(ns):
    @register_custom_op(op_name=f"{ns}::f", mutates_args=["total"], out_shape=0)
    def f(x: Tensor, total: Tensor | None = None) -> Tensor:
        if total is not None:
            total += x
        return x * 2

    total = torch.zeros(1)
    for call in (f, f, torch.compile(lambda *a: f(*a), backend="aot_eager", fullgraph=True)):
        assert call(ONE).item() == call(ONE, total).item() == 2
    assert total.item() == 3


def test_an_in_place_op_needs_no_fake_and_may_mutate_a_list(ns):
    def bump(tensors: list[Tensor]) -> None:
        for tensor in tensors:
            tensor.add_(1)

    direct_register_custom_op(f"{ns}::f", bump, ["tensors"])
    tensors, overload = [torch.zeros(1), torch.zeros(1)], in_torch(ns).default
    torch.compile(lambda t: overload(t), backend="aot_eager", fullgraph=True)(tensors)
    assert [tensor.item() for tensor in tensors] == [1, 1]


def scaled(x: Tensor, factor: float) -> Tensor:
    return x * factor


class Doubler:
    def __call__(self, x: Tensor) -> Tensor:
        return x * 2


@pytest.mark.parametrize(
    "body",
    [
        torch.no_grad()(double),
        torch.inference_mode()(double),
        functools.partial(scaled, factor=2.0),
        Doubler(),
        Doubler().__call__,
        register_custom_op(double, op_name="core_test::already", out_shape=0),
    ],
)
def test_decorated_functions_and_other_callables_register(ns, body):
    direct_register_custom_op(f"{ns}::f", body)
    assert in_torch(ns)(ONE).item() == 2


def test_an_op_with_no_effect_gets_a_warning_and_still_runs(ns):
    calls = []

    def log(x: Tensor) -> None:
        calls.append(x)

    with pytest.warns(UserWarning, match="returns nothing and mutates nothing"):
        direct_register_custom_op(f"{ns}::f", log)
    in_torch(ns)(ONE)
    assert len(calls) == 1


@pytest.mark.parametrize(
    "fake",
    [lambda x: like(x), lambda a, b: like(a), lambda factor, x: like(x), lambda a: like(a)],
)
def test_a_fake_with_other_parameters_gets_a_warning_and_still_traces(ns, fake):
    with pytest.warns(UserWarning, match="but its fake takes"):
        direct_register_custom_op(f"{ns}::f", scaled, fake_impl=fake)
    assert in_torch(ns)(torch.empty(5, device="meta"), 2.0).shape == (5,)


def test_an_op_without_tensor_arguments_runs_and_traces(ns):
    @op(f"{ns}::f")
    def f(size: int, device: torch.device) -> Tensor:
        return torch.ones(size, device=device)

    compiled = torch.compile(lambda: f(2, torch.device("cpu")), backend="aot_eager", fullgraph=True)
    assert f(2, "cpu").tolist() == compiled().tolist() == [1, 1]


def test_a_reload_drops_the_backward_and_the_kernels_that_its_module_no_longer_has(
    ns, write_module
):
    head = f"@op('{ns}::f')\ndef f(x: Tensor) -> Tensor: return x * FACTOR\n"
    extras = "f.kernel('old')(lambda x: x * 2)\nf.register_autograd(lambda ctx, g: g * 2)\n"
    f = write_module(ns, f"{head}{extras}FACTOR = 2").f
    f.kernel("plugin", when=lambda x: False)(triple)
    write_module(ns, f"{head}FACTOR = 3")
    x = torch.ones(1, requires_grad=True)
    f(x).backward()
    assert (f(ONE).item(), x.grad.item(), list(f.kernels)) == (3, 3, ["plugin", "reference"])
