import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch

from opstrata.core import CustomOp, configure_custom_ops
from opstrata.platforms import use_platform

KINDS = ["cuda", "hip", "xpu", "npu", "musa", "tpu", "mps", "cpu", "oot"]


@pytest.fixture(autouse=True)
def _own_registries(monkeypatch):
    monkeypatch.setattr(CustomOp, "op_registry", dict(CustomOp.op_registry))
    monkeypatch.setattr(CustomOp, "op_registry_oot", {})


@CustomOp.register("test_scale")
class Scale(CustomOp):
    def __init__(self, factor=2.0):
        super().__init__()
        self.factor = factor

    def forward_native(self, x):
        return x * self.factor

    def forward_cpu(self, x):
        return x * self.factor + 100


def module_with(*kinds):
    methods = {f"forward_{kind}": lambda self, kind=kind: kind for kind in kinds}
    return type("Probe", (CustomOp,), methods)()


@pytest.mark.parametrize("kind", KINDS)
def test_each_platform_runs_its_own_method_and_else_falls_back(kind):
    others = [other for other in KINDS if other != kind]
    with use_platform(kind):
        assert module_with("native", *KINDS)() == kind
        assert module_with("native", *others)() == ("cuda" if kind == "hip" else "native")
        assert module_with("native")() == "native"
        with pytest.raises(NotImplementedError, match=f"Probe has nothing to run on {kind}"):
            module_with()()


def test_register_names_the_class_and_refuses_a_second_one():
    assert (Scale.name, CustomOp.op_registry["test_scale"]) == ("test_scale", Scale)
    with pytest.raises(ValueError, match="already registered"):
        CustomOp.register("test_scale")(type("Other", (CustomOp,), {}))


@pytest.mark.parametrize(
    ("spec", "enabled", "default_on"),
    [
        ("", True, True),
        ("all", True, True),
        ("none", False, False),
        ("all,-test_scale", False, True),
        (" none , +test_scale ", True, False),
        ("-another", True, True),
    ],
)
@pytest.mark.parametrize("by_environment", [False, True])
def test_the_enable_syntax(spec, enabled, default_on, by_environment, monkeypatch):
    monkeypatch.setenv("OPSTRATA_CUSTOM_OPS", spec if by_environment else "none,+test_scale")
    configure_custom_ops(None if by_environment else spec)
    assert (Scale.enabled(), Scale.default_on()) == (enabled, default_on)
    with use_platform("cpu"):
        assert Scale()(1) == (102 if enabled else 2)


@pytest.mark.parametrize("spec", ["all,none", "+a,-a", "test_scale", "+"])
def test_a_contradictory_or_malformed_choice_is_refused(spec):
    with pytest.raises(ValueError, match="configure_custom_ops"):
        configure_custom_ops(spec)


def test_a_misspelt_name_gets_a_warning():
    configure_custom_ops("-test_scal")
    with pytest.warns(UserWarning, match="Did you mean 'test_scale'"):
        Scale()


@pytest.mark.parametrize("name", ["Scale", "test_scale"])
def test_an_out_of_tree_subclass_replaces_the_class(name):
    earlier = Scale()

    @CustomOp.register_oot(name=name)
    class Vendor(Scale):
        def forward_oot(self, x):
            return -x * self.factor

    with use_platform("oot"):
        assert Scale(3.0)(1) == -3
    assert type(copy.deepcopy(earlier)) is Scale
    with pytest.raises(ValueError, match="cannot replace 'Missing'"):
        CustomOp.register_oot(name="Missing")(Vendor)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_a_copy_runs_with_its_own_state(clone):
    with use_platform("cpu"):
        original = Scale(2.0)
        other = clone(original)
    other.factor = 5.0
    assert (original(1), other(1)) == (102, 105)


def test_a_pickle_binds_to_the_platform_that_loads_it():
    with use_platform("cpu"):
        saved = pickle.dumps(Scale())
    with use_platform("cuda"):
        assert pickle.loads(saved)(1) == 2


def test_a_module_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        reference = weakref.ref(Scale())
        assert reference() is None
    finally:
        gc.enable()


def test_a_subclass_may_override_dispatch_forward():
    class Chosen(Scale):
        def dispatch_forward(self):
            return self.special

        def special(self, x):
            return x - self.factor

    other = copy.copy(Chosen())
    other.factor = 1
    assert other(10) == 9


def test_it_compiles_with_fullgraph():
    with use_platform("cpu"):
        model = torch.nn.Sequential(Scale(2.0), Scale(3.0))
    assert torch.compile(model, backend="aot_eager", fullgraph=True)(torch.ones(1)).item() == 406


@pytest.fixture
def graphs(monkeypatch):
    """For each graph that `torch.compile` makes, which sizes of its tensors are symbolic."""
    made = []

    def backend(graph, inputs):
        values = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        sizes = [size for value in values if torch.is_tensor(value) for size in value.shape]
        made.append([isinstance(size, torch.SymInt) for size in sizes])
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    return made


def shift_class(dynamic_arg_dims=None):
    @CustomOp.register("test_shift", dynamic_arg_dims=dynamic_arg_dims)
    class Shift(CustomOp):
        amount = 1

        def forward_native(self, x):
            return x + self.amount

    return Shift


@pytest.mark.parametrize(
    ("spec", "compile_native", "count"), [("none", True, 1), ("none", False, 0), ("all", True, 0)]
)
def test_compile_native_compiles_a_disabled_op_only(graphs, spec, compile_native, count):
    configure_custom_ops(spec)
    module = shift_class()(compile_native=compile_native)
    for shape in (3, 4), (5, 6):
        assert torch.equal(module(torch.zeros(shape)), torch.ones(shape))
    assert graphs == [[True, True]] * count


@pytest.mark.parametrize("dims", [0, [-2]])
def test_dynamic_arg_dims_leaves_every_other_size_fixed(graphs, dims):
    configure_custom_ops("none")
    module = shift_class({"x": dims})(compile_native=True)
    module(torch.zeros(3, 4))
    assert torch.equal(module(x=torch.zeros(5, 4)), torch.ones(5, 4))
    assert graphs == [[True, False]]
    with pytest.raises(ValueError, match=r"dynamic_arg_dims names dimension .* has shape \[\]"):
        module(torch.zeros(()))


def test_dynamic_arg_dims_must_describe_forward_native():
    with pytest.raises(ValueError, match=r"names 'y', but forward_native takes \(self, x\)"):
        shift_class({"y": 0})
    with pytest.raises(TypeError, match="an int or a list of ints"):
        shift_class({"x": "0"})
    assert "test_shift" not in CustomOp.op_registry


def test_a_compiled_native_joins_an_outer_graph_and_a_copy_keeps_its_own_state(graphs):
    configure_custom_ops("none")
    module = shift_class({"x": 0})(compile_native=True)
    other = copy.deepcopy(module)
    other.amount = 10
    both = torch.compile(lambda x: other(module(x)), fullgraph=True)
    assert (both(torch.zeros(2)).tolist(), len(graphs)) == ([11, 11], 1)
    assert (other(torch.zeros(2)).tolist(), len(graphs)) == ([10, 10], 2)


def test_enter_torch_compile_runs_forward_native_until_it_is_left():
    with use_platform("cpu"):
        module = Scale()
        module.leave_torch_compile()
        module.enter_torch_compile(num_tokens=4)
        module.enter_torch_compile(num_tokens=4)
        for each in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module):
            assert (each.is_torch_compile, each(1)) == (True, 2)
            each.leave_torch_compile()
            assert (each.is_torch_compile, each(1)) == (False, 102)


@pytest.mark.parametrize(("num_tokens", "expected"), [(1, 2), (8, 102)])
def test_a_subclass_chooses_what_is_compiled_by_the_number_of_tokens(num_tokens, expected):
    class ForOneToken(Scale):
        def _torch_compile_forward(self, num_tokens):
            return self.forward_native if num_tokens == 1 else None

    with use_platform("cpu"):
        module = ForOneToken()
    module.enter_torch_compile(num_tokens)
    assert module(1) == expected


def test_a_method_that_is_never_selected_gets_one_warning():
    class Kernels(Scale):
        def forward_triton(self, x, block=64):
            return self.forward_fast(x)

        def forward_fast(self, x): ...

        def forward_cdua(self, x): ...

    class Inherits(Kernels): ...

    with pytest.warns(UserWarning, match="is never selected") as caught:
        Inherits(), Inherits()
    cdua, fast, triton = (str(each.message) for each in caught)
    assert cdua.startswith("Inherits.forward_cdua")
    assert cdua.endswith("Did you mean 'forward_cuda'?")
    assert fast.startswith("Inherits.forward_fast")
    assert triton.startswith("Inherits.forward_triton")


@pytest.mark.filterwarnings("error")
def test_a_helper_or_a_method_that_something_selects_gets_no_warning():
    class Helpers(Scale):
        forward_count = 0

        @staticmethod
        def forward_static(x): ...

        def forward_with_allreduce(self, x, group): ...

        @torch.no_grad()
        def forward_cuda(self, x):
            return [self.forward_triton(each) for each in x]

        def forward_triton(self, x):
            return self.forward_jit(x)

        def forward_jit(self, x): ...

        def forward_aiter(self, x): ...

        forward_hip = forward_aiter

    class Chooses(Scale):
        library = "triton"

        def dispatch_forward(self):
            return getattr(self, f"forward_{self.library}")

        def forward_triton(self, x):
            return -x

    Helpers()
    assert Chooses()(1) == -1
