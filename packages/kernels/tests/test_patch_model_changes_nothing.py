"""A patched model computes what the stock one does, whatever else is done to it."""

import copy
import functools
import gc
import pickle
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

from opstrata.core import observe_calls
from opstrata.kernels import patch_model
from opstrata.kernels._transformers import _patch

transformers = pytest.importorskip("transformers")
llama = pytest.importorskip("transformers.models.llama.modeling_llama")

IDS = torch.tensor([[5, 9, 2, 44, 7], [3, 3, 60, 1, 12]])
NORM, MLP, ATTENTION = "model.norm", "model.layers.0.mlp", "model.layers.0.self_attn"


@pytest.fixture(autouse=True)
def _uncompiled(monkeypatch):
    monkeypatch.setattr(_patch, "warmup", lambda *arguments: None)


def tiny(**changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "vocab_size": 64}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, attn_implementation="eager", **changes
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    return model


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def halved(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) * 0.5)


def swapped(function):
    return lambda *args, **kwargs: function(*args, **kwargs)[::-1]


def sharper(function):
    return lambda module, query, *args, **kwargs: function(module, query * 3, *args, **kwargs)


def doubled_input(function):
    return lambda self, hidden_states, **kwargs: function(self, hidden_states * 2, **kwargs)


def replace(owner, name, change):
    def apply(model, monkeypatch):
        target = model.get_submodule(owner) if isinstance(owner, str) else owner
        monkeypatch.setattr(target, name, change(getattr(target, name)))

    return apply


def hook(name, function):
    return lambda model, _: model.get_submodule(name).register_forward_hook(function)


def hub_kernel(model, monkeypatch):
    """What `kernels.kernelize` does to one layer's rotary function."""
    wrappers = getattr(model.get_submodule(ATTENTION), "_kernel_funcs", None)
    if not wrappers:
        pytest.skip("this transformers does not use this release of kernels")
    (wrapper,) = wrappers.values()
    unrotated = types.MethodType(lambda self, query, key, cos, sin: (query, key), wrapper)
    monkeypatch.setitem(vars(wrapper), "forward", unrotated)


def uneven(module, args, angles):
    return tuple(each * torch.linspace(0.5, 1.5, each.shape[-1]).to(each) for each in angles)


def then_uneven(function):
    return lambda *args, **kwargs: uneven(None, None, function(*args, **kwargs))


# Each change, and the module that is left if it comes first, with a word of the reason.
CHANGES = {
    "norm class": (replace(llama.LlamaRMSNorm, "forward", halved), NORM, "replaced"),
    "mlp class": (replace(llama.LlamaMLP, "forward", halved), MLP, "replaced"),
    "attention class": (replace(llama.LlamaAttention, "forward", doubled_input), ATTENTION, "repl"),
    "norm instance": (replace(NORM, "forward", halved), NORM, "replaced"),
    "activation instance": (replace(f"{MLP}.act_fn", "forward", halved), MLP, "replaced"),
    "activation hook": (hook(f"{MLP}.act_fn", lambda m, a, out: out * 3), MLP, "hook"),
    "silu": (replace(functional, "silu", halved), MLP, "replaced"),
    "rotary function": (replace(llama, "apply_rotary_pos_emb", swapped), ATTENTION, "replaced"),
    "hub kernel": (hub_kernel, ATTENTION, "kernelize"),
    "rotate_half": (replace(llama, "rotate_half", halved), ATTENTION, "rotate_half has been"),
    "angles hook": (hook("model.rotary_emb", uneven), ATTENTION, "hook"),
    "angles instance": (replace("model.rotary_emb", "forward", then_uneven), ATTENTION, "repl"),
    "angles class": (replace(llama.LlamaRotaryEmbedding, "forward", swapped), ATTENTION, "repl"),
    "attention function": (replace(llama, "eager_attention_forward", sharper), None, None),
    "linear class": (replace(nn.Linear, "forward", halved), None, None),
    "norm hook": (hook(NORM, lambda m, a, out: out * 3), None, None),
    "eps": (replace(NORM, "variance_epsilon", lambda _: 5.0), None, None),
    "activation": (replace(MLP, "act_fn", lambda _: nn.GELU()), None, None),
    "scaled angles": (replace("model.rotary_emb", "attention_scaling", lambda _: 1.7), None, None),
}


@pytest.mark.sampled("after")
@torch.no_grad()
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_before_or_after_patching_has_its_effect(name, when, monkeypatch):
    change, left, reason = CHANGES[name]
    model = tiny()
    unchanged = model(IDS).logits
    if when == "after":
        patch = patch_model(model)
        model(IDS)
    change(model, monkeypatch)
    if when == "before":
        patch = patch_model(model)
        if left is None:
            assert patch.left == {}
        else:
            assert reason in patch.left[left]
    found = model(IDS).logits
    patch.undo()
    expected = model(IDS).logits
    assert_same(found, expected)
    assert (expected - unchanged).abs().max() > 0.01


@torch.no_grad()
def test_code_that_only_watches_still_runs_and_a_pickle_loads_with_it(monkeypatch):
    model, seen, original = tiny(), [], llama.LlamaRMSNorm.forward
    patch_model(model)
    saved = pickle.dumps(model)
    monkeypatch.setattr(llama.LlamaRMSNorm, "forward", lambda *a: seen.append(1) or original(*a))
    assert NORM in patch_model(model).left
    assert seen == []
    for each in (model, pickle.loads(saved)):
        assert type(each.model.norm) is llama.LlamaRMSNorm
        each(IDS)
    assert len(seen) == 10


@pytest.mark.sampled(1)
@torch.no_grad()
@pytest.mark.parametrize("name", ["norm class", "attention class", "rotate_half", "angles class"])
def test_a_compiled_model_follows_code_that_is_replaced_later(name, monkeypatch):
    model = tiny()
    patch = patch_model(model)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    compiled(IDS)
    CHANGES[name][0](model, monkeypatch)
    found = compiled(IDS).logits
    patch.undo()
    assert_same(found, model(IDS).logits)


@pytest.mark.exhaustive
@torch.no_grad()
def test_a_hook_on_the_angles_has_its_effect_on_a_model_that_is_compiled_later():
    model = tiny()
    patch = patch_model(model)
    model.model.rotary_emb.register_forward_hook(uneven)
    torch.compiler.reset()
    found = torch.compile(model, backend="eager", fullgraph=True)(IDS).logits
    patch.undo()
    assert_same(found, model(IDS).logits)


def scale_angles_in_place(model, monkeypatch):
    def scale(module, args, kwargs):
        cos = kwargs["position_embeddings"][0]
        cos[..., 0] *= 3

    model.model.layers[0].register_forward_pre_hook(scale, with_kwargs=True)


@torch.no_grad()
def test_a_graph_stops_if_the_halves_of_its_angles_come_to_differ():
    model = tiny()
    patch_model(model)
    scale_angles_in_place(model, None)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="undo patch_model"):
        torch.compile(model, backend="eager", fullgraph=True)(IDS)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "change", [CHANGES["angles hook"][0], CHANGES["angles instance"][0], scale_angles_in_place]
)
def test_on_a_gpu_rope_serves_until_other_code_has_a_say_in_the_angles(change, mode, monkeypatch):
    model, ids, names = tiny().cuda(), IDS.cuda(), []
    patch = patch_model(model)
    with mode():
        with observe_calls(lambda name, _: names.append(name)):
            model(ids)
        assert names.count("opstrata::rope") == 2
        change(model, monkeypatch)
        found = model(ids).logits
        patch.undo()
        assert_same(found, model(ids).logits)


@torch.no_grad()
def test_a_compiled_model_sees_a_new_eps():
    model, x = tiny(), torch.randn(1, 3, 32)
    patch_model(model)
    compiled = torch.compile(model.model.norm, backend="eager", fullgraph=True)
    compiled(x)
    model.model.norm.variance_epsilon = 5.0
    assert_same(compiled(x), functional.rms_norm(x, (32,), model.model.norm.weight, 5.0))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("written", [0, 1])
def test_new_values_in_the_same_cos_or_sin_are_seen(mode, written):
    def second_step(model):
        with mode():
            angles = model.model.rotary_emb(x, torch.tensor([[0, 1, 2, 3]]))
            model.model.layers[0](x, position_embeddings=angles)
            later = model.model.rotary_emb(x, torch.tensor([[0, 5, 20, 90]]))
            angles[written].data.copy_(later[written])
            return model.model.layers[0](x, position_embeddings=angles)

    stock, model, x = tiny(), tiny(), torch.randn(1, 4, 32)
    assert patch_model(model).replaced[ATTENTION] == "rope"
    assert_same(second_step(model), second_step(stock))


@torch.no_grad()
def test_dynamic_angles_follow_the_length_and_probing_leaves_their_state():
    options = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    stock, model = (tiny(rope_parameters=options, max_position_embeddings=4) for _ in range(2))
    for each in (stock, model):
        each(IDS.repeat(1, 4))
    state = torch.get_rng_state()
    assert patch_model(model).replaced[ATTENTION] == "rope"
    assert torch.equal(torch.get_rng_state(), state)
    for ids in (IDS, IDS[:, :2], IDS.repeat(1, 6)):
        assert_same(model(ids).logits, stock(ids).logits)


def test_learnt_angles_get_their_gradients():
    def gradient(model):
        cos = torch.full((1, 4, 8), 0.5, requires_grad=True)
        model.requires_grad_(False)
        model.model.layers[0](x, position_embeddings=(cos, cos)).sum().backward()
        return cos.grad

    stock, model, x = tiny(), tiny(), torch.randn(1, 4, 32)
    patch_model(model)
    assert_same(gradient(model), gradient(stock))


class Uneven(llama.LlamaRotaryEmbedding):
    def forward(self, x, position_ids):
        return uneven(self, (), super().forward(x, position_ids))


def test_angles_that_differ_between_the_halves_leave_the_attention():
    model = tiny()
    model.model.rotary_emb = Uneven(model.config)
    assert "different angles" in patch_model(model).left[ATTENTION]


class TwoAxes(llama.LlamaRotaryEmbedding):
    """As in HunYuan-VL, the halves differ only for a token whose positions differ by axis."""

    def forward(self, x, position_ids):
        rows, columns = position_ids.expand(2, -1, -1)[..., None] * self.inv_freq
        angles = torch.cat([rows, columns], -1)
        return angles.cos(), angles.sin()


def test_halves_that_follow_different_axes_leave_the_attention():
    model = tiny()
    model.model.rotary_emb = TwoAxes(model.config)
    assert "different angles" in patch_model(model).left[ATTENTION]


def test_a_patched_model_is_freed_without_the_garbage_collector():
    patch_model(tiny())  # So that the next is not probed, which leaves graphs to collect.
    model = tiny()
    patch_model(model)
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


class Scale(nn.Module):
    """An RMS norm in other words than transformers', or with one difference from it."""

    def __init__(self, form="plain"):
        super().__init__()
        self.form, self.floor, self.weight = form, 1e-3, nn.Parameter(torch.randn(8))

    def forward(self, x):
        wide = x if self.form == "half precision" else x.float()
        if self.form == "clamp":
            wide = wide.clamp(-1000, 1000)
        if self.form == "long inputs" and x.shape[0] > 1000:
            wide = wide + 1
        if self.form == "state":
            self.last = x
        square = (wide * wide).mean(2 if self.form == "third dimension" else -1, keepdim=True)
        if self.form == "no gradient":
            with torch.no_grad():
                square = square * 1
        root = square.sqrt() + self.floor if self.form == "eps" else (square + self.floor).sqrt()
        if self.form == "training" and self.training:
            root = root * 2
        return (wide / root * self.weight).to(x.dtype)


class Block(nn.Module):
    """A gated MLP in other words than transformers', or with one difference from it."""

    def __init__(self, form="plain"):
        super().__init__()
        self.form, self.a, self.b, self.c = form, nn.Linear(8, 6), nn.Linear(8, 6), nn.Linear(6, 8)

    def forward(self, x):
        up, gate = self.a(x), self.b(x * 2 if self.form == "scaled input" else x)
        if self.form == "clamp":
            gate = gate.clamp(max=7.0)
        if self.form == "soft cap":
            gate = 1e4 * torch.tanh(gate / 1e4)
        out = self.c(up * gate * torch.sigmoid(gate * 1.702 if self.form == "slope" else gate))
        return out + x if self.form == "residual" else out


@pytest.mark.parametrize(("kind", "op"), [(Scale, "rms_norm"), (Block, "silu_and_mul")])
@pytest.mark.parametrize("shape", [(8,), (0, 8), (2, 3, 8), (2, 3, 4, 8)])
def test_a_module_of_any_name_is_recognised_by_what_it_computes(kind, op, shape):
    stock, x, seen = kind(), torch.randn(shape) * 0.03, []
    module = copy.deepcopy(stock)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert patch_model(module).replaced == {"": op}
    with torch.no_grad(), observe_calls(lambda name, _: seen.append(name)):
        assert_same(module(x), stock(x))
    assert seen == [f"opstrata::{op}"]
    assert_same(module(x=x), stock(x))


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (1, 0, 2, 3), (0, 3, 2, 1)])
@torch.no_grad()
def test_a_norm_keeps_the_strides_of_its_result(order):
    module, x = Scale(), torch.randn(2, 8, 3, 8).permute(order)
    expected = module(x)
    patch_model(module)
    assert_same(module(x), expected)
    assert module(x).stride() == expected.stride()


@torch.no_grad()
def test_a_mode_that_was_not_probed_runs_the_modules_own_code():
    module, x = Scale("training").eval(), torch.randn(3, 8)
    expected = module(x) / 2
    assert patch_model(module).replaced
    assert_same(module.train()(x), expected)


@pytest.mark.parametrize(
    ("kind", "form", "reason"),
    [
        (Scale, "clamp", "computes clamp"),
        (Scale, "long inputs", "branches on its input"),
        (Scale, "state", "sets last"),
        (Scale, "third dimension", "IndexError"),
        (Scale, "no gradient", "does not compute what rms_norm does"),
        (Scale, "eps", "does not compute what rms_norm does"),
        (Scale, "half precision", "rounds elsewhere"),
        (Block, "clamp", "computes clamp"),
        (Block, "soft cap", "does not compute what silu_and_mul"),
        (Block, "slope", "does not compute what silu_and_mul"),
        (Block, "scaled input", "not a projection of a gated activation"),
        (Block, "residual", "not a projection of a gated activation"),
    ],
)
def test_a_module_that_nearly_is_an_op_is_left(kind, form, reason):
    module = kind(form)
    with pytest.warns(UserWarning, match=reason):
        assert reason in patch_model(module).left[""]
    assert type(module) is kind


@torch.no_grad()
def test_a_tiny_eps_is_not_taken_for_none():
    module = llama.LlamaRMSNorm(8, eps=1e-20)
    assert patch_model(module).replaced
    assert torch.equal(module(torch.zeros(2, 8)), torch.zeros(2, 8))


class Biased(Scale):
    def forward(self, x):
        wide = x.float()
        out = (wide / ((wide * wide).mean(-1, True) + self.floor).sqrt() * self.weight).to(x.dtype)
        return out if getattr(self, "bias", None) is None else out + self.bias


@torch.no_grad()
@pytest.mark.parametrize("before", ["missing", "attribute", "parameter"])
@pytest.mark.parametrize("after", ["parameter", "buffer", "attribute"])
def test_a_bias_that_comes_after_patching_is_added(before, after):
    module, x, bias = Biased(), torch.randn(3, 8), torch.randn(8)
    if before == "attribute":
        module.bias = None
    if before == "parameter":
        module.register_parameter("bias", None)
    expected = module(x) + bias
    assert patch_model(module).replaced
    if before != "missing":
        del module.bias
    if after == "buffer":
        module.register_buffer("bias", bias)
    else:
        module.bias = nn.Parameter(bias) if after == "parameter" else bias
    assert_same(module(x), expected)


class Swish(nn.Module):
    """SiLU, for as long as beta is 1."""

    def __init__(self, beta):
        super().__init__()
        self.beta = beta

    def forward(self, x):
        return x * torch.sigmoid(x * self.beta)


class OwnMLP(llama.LlamaMLP):
    pass


@pytest.mark.parametrize(
    ("kind", "beta", "reason"),
    [
        (OwnMLP, nn.Parameter(torch.ones(())), "act_fn has weights"),
        (OwnMLP, nn.Buffer(torch.ones(())), "act_fn has weights"),
        (llama.LlamaMLP, 1.0, "act_fn is a Swish, from another package"),
    ],
)
def test_an_activation_that_could_change_unseen_is_left(kind, beta, reason):
    module = kind(tiny().config)
    module.act_fn = Swish(beta)
    with pytest.warns(UserWarning, match=reason):
        assert reason in patch_model(module).left[""]
