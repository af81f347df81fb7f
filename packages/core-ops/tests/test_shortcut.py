"""Skipping the dispatcher must never show: each situation is compared with the plain call."""

import gc
import inspect
import sys
import tracemalloc
import warnings
from unittest import mock

import pytest
import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from opstrata.core import direct_register_custom_op, op, register_custom_op
from opstrata.core._torch import dispatch

RAN = []


def record(who, *arguments):
    RAN.append((who, [(type(a).__name__, a.is_conj(), a.is_neg()) for a in arguments[:2]]))
    RAN.append([repr(a) for a in arguments[2:]])


@op("shortcut::selecting")
def selecting(x: Tensor, y: Tensor, factor: float = 2.0, count: int = 1) -> Tensor:
    return x * factor * count + y


@selecting.kernel("fast")
def _(x, y, factor=2.0, count=1):
    record("fast", x, y, factor, count)
    return x * factor * count + y


@register_custom_op(op_name="shortcut::opaque", out_shape=0)
def opaque(x: Tensor, y: Tensor, factor: float = 2.0, count: int = 1) -> Tensor:
    record("body", x, y, factor, count)
    return x * factor * count + y


@register_custom_op(op_name="shortcut::inplace", mutates_args=["x"])
def inplace(x: Tensor, y: Tensor, factor: float = 2.0, count: int = 1) -> None:
    record("body", x, y, factor, count)
    x.data.mul_(factor * count).add_(y)


def under(context):
    def situation(f, x, y):
        with context():
            return f(x, y)

    return situation


def seen_by_dispatch_mode(f, x, y):
    seen = []

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    with Mode():
        return f(x, y), f(x, y), seen


def seen_by_function_mode(f, x, y):
    seen = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    with Mode():
        return f(x, y), f(x, y), seen


def seen_by_subclass(f, x, y):
    seen = []

    class Logged(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(getattr(func, "__name__", ""))
            return super().__torch_function__(func, types, args, kwargs)

    logged = y.as_subclass(Logged)
    return f(x, logged), f(x, logged), seen.copy()


def seen_by_profiler(f, x, y):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        f(x, y)
    return [event.name for event in profile.events() if "cut::" in event.name]


def targets(graph):
    return [str(node.target) for node in graph.nodes if node.op == "call_function"]


def seen_by_dynamo(f, x, y):
    seen = []

    def backend(module, inputs):
        seen.extend(targets(module.graph))
        return module

    return torch.compile(lambda x, y: f(x, y), backend=backend, fullgraph=True)(x, y), seen


def seen_by_export(f, x, y):
    class Model(torch.nn.Module):
        def forward(self, x, y):
            return f(x, y), x + 1

    return targets(torch.export.export(Model(), (x, y)).graph)


def seen_by_jit(f, x, y):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit.trace")
    traced = torch.jit.trace(lambda x, y: (f(x, y), x + 1)[1], (x, y), check_trace=False)
    returning = torch.jit.trace(lambda x, y: f(x, y), (x, y), check_trace=False)
    return [node.kind() for each in (traced, returning) for node in each.graph.nodes()]


def on_fake_tensors(f, x, y):
    with FakeTensorMode() as mode:
        return f(mode.from_tensor(x), mode.from_tensor(y))


def gradient(f, x, y):
    y.requires_grad_()
    with torch.no_grad():  # Warms the shortcut for tensors that require a gradient.
        f(x, y)
    out = f(x, y)
    (x if out is None else out).sum().backward()
    return y.grad


def forward_gradient(f, x, y):
    with forward_ad.dual_level():
        out = f(x, forward_ad.make_dual(y, torch.ones_like(y)))
        return None if out is None else tuple(forward_ad.unpack_dual(out))


def inference_tensors(f, x, y):
    with torch.inference_mode():
        x, y = x.clone(), y.clone()
        return f(x, y), f(x, y), x


def inference_tensor_outside(f, x, y):
    with torch.inference_mode():
        y = y.clone()
    return f(x, y), f(x, y)


def twice(make):
    """A second call would take any shortcut that the first one wrongly opened."""
    return lambda f, x, y: [f(*make(x, y)), f(*make(x, y))]


SITUATIONS = {
    "plain": twice(lambda x, y: (x, y)),
    "no_grad": under(torch.no_grad),
    "inference_mode": under(torch.inference_mode),
    "inference tensors": inference_tensors,
    "inference tensor outside the mode": inference_tensor_outside,
    "autocast": under(lambda: torch.autocast("cpu")),
    "default device": under(lambda: torch.device("meta")),
    "dynamo": seen_by_dynamo,
    "export": seen_by_export,
    "dispatch mode": seen_by_dispatch_mode,
    "function mode": seen_by_function_mode,
    "make_fx": lambda f, x, y: targets(make_fx(lambda x, y: f(x, y))(x, y).graph),
    "fx proxies": lambda f, x, y: targets(fx.symbolic_trace(lambda x, y: f(x, y)).graph),
    "jit.trace": seen_by_jit,
    "profiler": seen_by_profiler,
    "vmap": lambda f, x, y: torch.vmap(f)(torch.stack([x, x]), torch.stack([y, y])),
    "func.grad": lambda f, x, y: torch.func.grad(lambda x: f(x, y).sum())(x),
    "functionalize": lambda f, x, y: torch.func.functionalize(lambda x, y: f(x, y))(x, y),
    "subclass": seen_by_subclass,
    "fake tensors": on_fake_tensors,
    "fake mode": under(lambda: FakeTensorMode(allow_non_fake_inputs=True)),
    "meta": twice(lambda x, y: (x.to("meta"), y.to("meta"))),
    "sparse": twice(lambda x, y: (x, y.to_sparse())),
    "gradient": gradient,
    "forward gradient": forward_gradient,
    "parameter": twice(lambda x, y: (x, torch.nn.Parameter(y, requires_grad=False))),
    "conjugate view": twice(lambda x, y: (x * 1j, (y * 1j).conj())),
    "negative view": twice(lambda x, y: (x, (y * 1j).conj().imag)),
    "one tensor twice": twice(lambda x, y: (x, x)),
    "transposed": twice(lambda x, y: (x.T, y.T)),
    "other rank": twice(lambda x, y: (x[0], y[0])),
    "other dtype": twice(lambda x, y: (x.double(), y.double())),
    "int for a float": twice(lambda x, y: (x, y, 3)),
    "tensor for a float": twice(lambda x, y: (x, y, torch.tensor(3.0))),
    "bool for an int": twice(lambda x, y: (x, y, 2.0, True)),
    "float for an int": twice(lambda x, y: (x, y, 2.0, 1.5)),
    "int too large": twice(lambda x, y: (x, y, 2.0, 2**70)),
    "string for a float": twice(lambda x, y: (x, y, "3")),
    "number for a tensor": twice(lambda x, y: (x, 3.0)),
    "None for a tensor": twice(lambda x, y: (x, None)),
}


def described(value):
    if isinstance(value, list | tuple):
        return [described(member) for member in value]
    if not isinstance(value, Tensor):
        return value
    has_values = type(value) is Tensor and not value.is_meta
    facts = (type(value).__name__, value.dtype, value.shape, value.stride(), value.requires_grad)
    return (*facts, value.tolist() if has_values else None)


def outcome(situation, function):
    x, y = torch.arange(6.0).view(2, 3), torch.arange(6.0).view(2, 3) + 10
    RAN.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            result = described(situation(function, x, y))
        except Exception as error:
            result = type(error)
    return result, RAN.copy(), x.tolist(), x._version


def dispatches(function, *args):
    names = []
    sys.setprofile(lambda frame, *_: names.append(frame.f_code.co_name))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return "_kernel" in names


@pytest.fixture(scope="module")
def plain():
    """The same ops with no shortcut, so that each call is that of `Caller` and the dispatcher."""
    with mock.patch.object(dispatch, "SHORTCUT_AVAILABLE", False):
        ops = {"selecting": op("plaincut::selecting")(selecting.reference)}
        ops["selecting"].kernel("fast")(selecting.kernels["fast"].function)
        for name, options in (("opaque", {"out_shape": 0}), ("inplace", {"mutates_args": ["x"]})):
            body = globals()[name].__wrapped__
            ops[name] = register_custom_op(body, op_name=f"plaincut::{name}", **options)
        for function in ops.values():
            assert dispatches(function, torch.ones(1), torch.ones(1))
    return ops


@pytest.mark.sampled(130)
@pytest.mark.parametrize("situation", SITUATIONS)
@pytest.mark.parametrize("route", ["function", "overload", "packet"])
@pytest.mark.parametrize("name", ["selecting", "opaque", "inplace"])
def test_a_warm_shortcut_behaves_as_the_plain_call_does(plain, name, route, situation):
    function, oracle = globals()[name], plain[name]
    if route != "function":
        function, oracle = getattr(torch.ops.shortcut, name), getattr(torch.ops.plaincut, name)
    if route == "overload":
        function, oracle = function.default, oracle.default
    x, y = torch.ones(2, 3), torch.ones(2, 3)
    for _ in range(70):  # Enough to regain a place in a full table.
        function(x, y)
    assert not dispatches(function, x, y)

    found = outcome(SITUATIONS[situation], function)
    expected = outcome(SITUATIONS[situation], oracle)
    assert repr(found) == repr(expected).replace("plaincut", "shortcut")
    # Agreeing on an error proves little, so most situations must succeed.
    wrong_call = situation in ("int too large", "string for a float", "float for an int")
    if name == "selecting" and not wrong_call and "for a tensor" not in situation:
        assert not isinstance(found[0], type)


def test_a_function_is_written_at_its_first_call(ns):
    @register_custom_op(op_name=f"{ns}::clear", mutates_args=["x"])
    def clear(x: Tensor, value: float = 0.0) -> None:
        x.fill_(value)

    assert clear.__code__.co_argcount == 0
    assert str(inspect.signature(clear)).startswith("(x: torch.Tensor, value: float = 0.0)")
    clear(torch.ones(1))
    assert inspect.getsource(clear.__code__).startswith("def call(x, value=")


def add_one(x: Tensor) -> Tensor:
    return x + 1


def test_a_second_overload_takes_its_packet_back_to_torch(ns):
    def add(x: Tensor, y: Tensor) -> Tensor:
        return x + y

    direct_register_custom_op(f"{ns}::f", add_one)
    packet, x = getattr(torch.ops, ns).f, torch.full([1], 5.0)
    assert packet(x).item() == packet(x).item() == 6
    direct_register_custom_op(f"{ns}::f.two", add)
    assert (packet(x).item(), packet(x, x).item(), packet.two(x, x).item()) == (6, 10, 10)


def test_a_graph_break_at_a_handle_runs_the_op_eagerly(ns):
    direct_register_custom_op(f"{ns}::f", add_one, fake_impl=lambda x: x.new_empty(int(x[0])))
    packet = getattr(torch.ops, ns).f
    compiled = torch.compile(lambda x: packet(x * 2) * 3, backend="eager")
    assert [compiled(torch.ones(1)).item() for _ in range(3)] == [9] * 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_still_knows_a_handle():
    def program(x: Tensor):
        return torch.ops.shortcut.opaque(x, x)

    assert "shortcut::opaque" in str(torch.jit.script(program).graph)


def test_optional_tensors_and_lists_take_the_shortcut_and_arrive_as_annotated(ns):
    @register_custom_op(op_name=f"{ns}::f", out_shape=0)
    def f(x: Tensor, bias: Tensor | None, sizes: tuple[int, ...]) -> Tensor:
        assert type(sizes) is tuple
        return x + sum(sizes) + (0 if bias is None else bias)

    x = torch.zeros(1)
    for bias, expected in [(None, 3), (torch.ones(1), 4)] * 2:
        assert f(x, bias, [1, 2]).item() == expected
        assert not dispatches(f, x, bias, [1, 2])


@pytest.mark.parametrize("warm_calls", [0, 2])
@pytest.mark.parametrize(
    "key", ["CPU", "CompositeExplicitAutograd", "AutogradCPU", "ADInplaceOrView"]
)
@pytest.mark.parametrize("register", [op, lambda name: register_custom_op(op_name=name)])
@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
def test_a_kernel_registered_with_torch_is_not_bypassed(ns, register, key, warm_calls):
    @register(f"{ns}::f")
    def f(x: Tensor) -> Tensor:
        return x + 1

    assert [f(torch.zeros(1)).item() for _ in range(warm_calls)] == [1] * warm_calls
    library = torch.library.Library(ns, "FRAGMENT")
    library.impl("f", lambda x: x + 2, key, allow_override=True)
    assert [f(torch.zeros(1)).item() for _ in range(3)] == [2, 2, 2]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("view", [lambda x: x.view(-1), Tensor.detach, lambda x: x.data])
@pytest.mark.parametrize("register", [op, lambda name: register_custom_op(op_name=name)])
def test_a_result_is_never_a_view_of_an_input_whatever_came_first(ns, register, view, mode):
    def body(x: Tensor, copies: bool) -> Tensor:
        return x.clone() if copies else view(x)

    f = register(f"{ns}::f")(body)
    if register is op:
        f.kernel("k")(body)
    with mode():
        for call in (f, getattr(torch.ops, ns).f):
            x = torch.ones(2)
            call(x, True)
            call(x, False).zero_()
            assert x.tolist() == [1, 1]


def test_repeated_tensors_ints_for_floats_and_many_layouts_take_the_shortcut(ns):
    @op(f"{ns}::f")
    def f(x: Tensor, y: Tensor, z: Tensor, factor: float) -> Tensor:
        return x + y * factor + z

    calls = []
    for dtype in (torch.half, torch.bfloat16, torch.float, torch.double):
        for rank in range(6):
            x, y = (torch.full([1] * rank, value, dtype=dtype) for value in (1, 2))
            calls += [((x, x, x, 2.0), 4), ((x, y, x, 2), 6), ((y, x, x, 2.0), 5)]
    for arguments, expected in calls * 2:
        assert f(*arguments).item() == expected
    assert not any(dispatches(f, *arguments) for arguments, _ in calls)


PRIVATE = [
    "_C._dynamo.guards.TensorGuards",
    "_C._is_torch_function_mode_enabled",
    "autograd.profiler._is_profiler_enabled",
    "_C._len_torch_dispatch_stack",
    "_C._dispatch_keys",
    "_C._dispatch_tls_local_include_set",
    "_C._dispatch_tls_local_exclude_set",
    "_C._dispatch_has_kernel_for_dispatch_key",
    "_C._after_autograd_keyset",
    "_C._increment_version",
    "_C._is_alias_of",
    "_C._storage_address",
    "_C._storage_Use_Count",
    "_C.parse_schema",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "jit._builtins._register_builtin",
]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("change", ["missing", "raises", "says true", "says nothing"])
def test_calls_stay_right_when_a_private_torch_name_is_missing_or_changed(run_python, change):
    source = """
        import functools, importlib, sys, types, torch
        from torch import Tensor
        from torch.overrides import TorchFunctionMode

        def raises(*args, **kwargs):
            raise TypeError("it takes other arguments now")

        def says_true(*args, **kwargs):
            is_guard = "dynamic_dims_sizes" in kwargs
            return types.SimpleNamespace(check=lambda *tensors: True) if is_guard else True

        class Counting(TorchFunctionMode):
            calls = 0
            def __torch_function__(self, func, types, args=(), kwargs=None):
                self.calls += "add.default" in str(func)
                return func(*args, **(kwargs or {}))

        change, *paths = sys.argv[1:]
        stand_in = {"raises": raises, "says true": says_true}.get(change, lambda *a, **k: None)
        for number, path in enumerate(paths):
            *parents, name = path.split(".")
            owner = functools.reduce(getattr, parents, torch)
            saved = getattr(owner, name)  # Fails if this torch has lost the name.
            for module in [m for m in sys.modules if m.startswith("opstrata.core")]:
                del sys.modules[module]
            delattr(owner, name) if change == "missing" else setattr(owner, name, stand_in)
            core = importlib.import_module("opstrata.core")
            setattr(owner, name, saved)

            @core.op(f"changed{number}::add", mutates_args=["x"])
            def add(x: Tensor, step: float = 1.0) -> Tensor:
                return x.add_(step).view(-1)

            add.kernel("k", when=lambda x, step: True)(add.reference)
            x = torch.zeros(1)
            results = [add(x), add(x), add(x, 2.0)]
            with Counting() as mode:
                add(x.clone())
            weight = torch.ones(1, requires_grad=True)
            has_gradient = add(weight * 1).requires_grad
            print([r.item() for r in results], x.item(), x._version >= 3, mode.calls, has_gradient)
    """
    expected = "[1.0, 2.0, 4.0] 4.0 True 1 True"
    assert run_python(source, change, *PRIVATE).splitlines() == [expected] * len(PRIVATE)


@pytest.mark.exhaustive
@pytest.mark.parametrize("calls", [40_000, pytest.param(1_000_000, marks=pytest.mark.exhaustive)])
def test_memory_stays_flat_while_shapes_ranks_and_dtypes_change(ns, calls):
    @op(f"{ns}::f", mutates_args=["x"])
    def f(x: Tensor) -> None: ...

    f.kernel("idle")(lambda x: None)
    bases = [torch.empty(1, dtype=d) for d in (torch.half, torch.float, torch.double)]

    def run(numbers):
        for number in numbers:
            f(bases[number % 3].expand(*[1] * (number % 5), number))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = run(range(3000))
        # Python's own attribute cache may take this much; one object kept by each call is more.
        assert run(range(3000, 3000 + calls)) - before < 300_000
    finally:
        tracemalloc.stop()


def test_a_call_runs_the_same_code_however_many_ops_and_kernels_exist(ns):
    def reference(x: Tensor) -> Tensor:
        return x + 1

    def events(function):
        function(x)
        seen = []
        sys.setprofile(lambda frame, event, _: seen.append(event))
        function(x)
        sys.setprofile(None)
        return len(seen)

    x, f = torch.ones(1), op(f"{ns}::f")(reference)
    f.kernel("best", priority=999)(reference)
    before = events(f)
    for number in range(50):
        f.kernel(f"k{number}")(reference)
        op(f"{ns}::other{number}")(reference)
    assert events(f) == before
