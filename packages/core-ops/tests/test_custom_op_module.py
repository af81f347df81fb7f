import copy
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
