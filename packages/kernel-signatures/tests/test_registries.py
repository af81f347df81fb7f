import pytest
import torch

from opstrata.signatures import (
    InputGenerator,
    TensorFormat,
    format_signature,
    get_benchmark_shapes,
    get_input_generator,
    get_standard_shapes,
    set_benchmark_shapes,
    set_input_generator,
    set_standard_shapes,
)


class Rows(InputGenerator):
    def generate(self, tokens):
        return {"x": self.randn(tokens, 8)}


def rows(**options):
    set_input_generator("registry_test", "rows", Rows)
    return get_input_generator("registry_test", "rows", torch.bfloat16, {"causal": True}, **options)


def test_a_generator_keeps_its_arguments():
    signature = format_signature(x=TensorFormat(torch.bfloat16))
    made = rows(format_signature=signature, device="cpu", seed=7)
    assert (made.op_family, made.op_mode, made.dtype) == ("registry_test", "rows", torch.bfloat16)
    assert (made.traits, made.format_signature, made.seed) == ({"causal": True}, signature, 7)
    assert made.device == made.rng.device == torch.device("cpu")


def test_a_seed_reproduces_its_inputs_and_leaves_the_global_seed_alone():
    state = torch.get_rng_state()
    first, again, other = (rows(seed=seed).generate(tokens=4)["x"] for seed in (1, 1, 2))
    assert first.dtype == torch.bfloat16
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def test_without_an_accelerator_the_device_is_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    assert rows().device == torch.device("cpu")


def test_meta_inputs_can_be_of_any_size():
    assert rows(device=torch.device("meta")).generate(tokens=2**40)["x"].is_meta


def test_a_generator_must_be_callable_and_define_generate():
    with pytest.raises(TypeError, match=r"registry_test\.bad must be a class"):
        set_input_generator("registry_test", "bad", rows())
    with pytest.raises(NotImplementedError, match="must define generate"):
        InputGenerator("registry_test", "bare", torch.float32, None).generate()


@pytest.mark.parametrize(
    ("store", "fetch"),
    [(set_standard_shapes, get_standard_shapes), (set_benchmark_shapes, get_benchmark_shapes)],
)
def test_shapes_are_deep_copied_in_and_out(store, fetch):
    shapes = [{"lengths": [1, 2]}]
    store("registry_test", "copied", shapes)
    shapes[0]["lengths"].append(3)
    fetch("registry_test", "copied")[0]["lengths"].append(4)
    assert fetch("registry_test", "copied") == [{"lengths": [1, 2]}]
    with pytest.raises(TypeError, match="list of dicts"):
        store("registry_test", "copied", {"tokens": 1})


def test_benchmark_shapes_fall_back_to_the_standard_ones():
    key = "registry_test", "fallback"
    set_standard_shapes(*key, [{"tokens": 1}])
    assert get_benchmark_shapes(*key) == [{"tokens": 1}]
    set_benchmark_shapes(*key, [{"tokens": 512}])
    assert get_benchmark_shapes(*key) == [{"tokens": 512}]
    assert get_standard_shapes(*key) == [{"tokens": 1}]


@pytest.mark.parametrize(
    "fetch",
    [
        get_standard_shapes,
        get_benchmark_shapes,
        lambda *key: get_input_generator(*key, torch.float32, None),
    ],
)
def test_an_unknown_key_lists_the_known_ones(fetch):
    set_input_generator("registry_test", "rows", Rows)
    set_standard_shapes("registry_test", "rows", [{"tokens": 1}])
    with pytest.raises(KeyError, match=r"registry_test\.rose; known: .*registry_test\.rows"):
        fetch("registry_test", "rose")
