"""examples/engine.py gives the greedy tokens of transformers."""

import contextlib
import importlib
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch._inductor import config, scheduler, utils

from opstrata.core import get_op, observe_calls
from opstrata.emulator import emulate

EXAMPLES = Path(__file__).parents[1] / "examples"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 2
# With room for two sequences and eight tokens, these are chunked, mixed with decodes, and queued.
PROMPTS = [[5, 9, 2], list(range(40, 60)), [7], list(range(11))]
ROOM = {"max_tokens": 8, "max_sequences": 2}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("engine")


def tiny(model_type):
    # Weights this large make attention sharp, so that a wrong position or page changes the tokens.
    sizes = {"hidden_size": 48, "intermediate_size": 80, "vocab_size": 97, "initializer_range": 0.3}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "num_hidden_layers": LAYERS}
    if model_type == "qwen3_moe":
        sizes |= {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        settings = transformers.AutoConfig.for_model(model_type, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(settings).eval()
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.data.uniform_(0.5, 1.5)
    return model


def greedy(source, prompts, steps):
    options = {"max_new_tokens": steps, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return [
        source.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, -steps:].tolist()
        for ids in (torch.tensor([prompt]) for prompt in prompts)
    ]


def serve(example, model, prompts, steps, **options):
    requests = [example.Request(prompt, steps) for prompt in prompts]
    return example.Engine(model, **options).run(requests)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_a_tiny_model_gives_the_tokens_of_transformers(example, model_type):
    source, counts = tiny(model_type), []

    def note(name, arguments):
        if name == "opstrata::varlen_attention":
            counts.append(arguments["query_starts"].diff().tolist())

    with observe_calls(note):  # Too few pages for all, so they are freed and used again.
        found = serve(example, example.Decoder(source, pages=5), PROMPTS, 20, **ROOM)
    assert found == greedy(source, PROMPTS, 20)
    assert len({token for output in found for token in output}) > 10
    assert [1, 7] in counts  # A decode beside a chunk of a prompt.


def serve_on_the_emulator(example, source, prompts, steps, **options):
    """The tokens, with each op forced to its Triton kernel, and the count of graph replays."""
    names = """rms_norm fused_add_rms_norm rope write_kv_cache varlen_attention paged_attention
        silu_and_mul route_experts fused_moe sample"""
    used = set()
    with emulate("h100"), contextlib.ExitStack() as stack:
        for name in names.split():
            stack.enter_context(get_op(name).use("triton"))
        stack.enter_context(observe_calls(lambda name, _: used.add(name.partition("::")[2])))
        graph = torch.cuda.CUDAGraph
        counting = mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay)
        replay = stack.enter_context(counting)
        found = serve(example, example.Decoder(source, pages=6).cuda(), prompts, steps, **options)
    assert used <= set(names.split())
    return found, replay.call_count


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_the_triton_kernels_and_a_cuda_graph_give_the_same_tokens(example, model_type):
    source = tiny(model_type)
    found, replays = serve_on_the_emulator(example, source, PROMPTS, 6, **ROOM)
    assert found == greedy(source, PROMPTS, 6)
    assert replays >= 6


def test_a_model_need_not_be_on_the_current_gpu(example):
    source = tiny("llama")
    with emulate("h100", devices=2):
        found = serve(example, example.Decoder(source, pages=2).to("cuda:1"), PROMPTS[:1], 6)
    assert found == greedy(source, PROMPTS[:1], 6)


def test_a_request_is_served_once(example):
    engine, request = example.Engine(example.Decoder(tiny("llama"))), example.Request([5], 2)
    engine.add(request)
    for _ in range(3):  # While it waits, while it runs, and after.
        with pytest.raises(ValueError, match="added before"):
            engine.add(request)
        engine.step()
    assert len(request.output) == 2


def test_a_sampled_request_gets_the_same_tokens_alone_and_in_a_batch(example):
    model = example.Decoder(tiny("llama"))

    def request(seed):
        return example.Request(PROMPTS[1], 12, temperature=2.0, top_k=30, top_p=0.95, seed=seed)

    first, second = example.Engine(model, **ROOM).run([request(1), request(2)])
    assert first != second
    assert example.Engine(model).run([request(2)]) == [second]


def test_generate_is_the_same_in_one_call(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    llama, source = runpy.run_path(str(EXAMPLES / "llama.py")), tiny("llama")
    assert llama["generate"](llama["Llama"](source), PROMPTS, 3).tolist() == greedy(
        source, PROMPTS, 3
    )


def test_a_request_ends_at_its_stop_token(example):
    source = tiny("llama")
    (expected,) = greedy(source, PROMPTS[:1], 8)
    request = example.Request(PROMPTS[0], 8, stop_token=expected[3])
    (found,) = example.Engine(example.Decoder(source)).run([request])
    assert found == expected[: expected.index(expected[3]) + 1]


@pytest.mark.exhaustive
def test_compiled_a_step_is_one_graph_split_at_attention(example):
    torch.compiler.reset()
    source, prompts = tiny("llama"), PROMPTS[:2]
    # Inductor partitions only GPU work, so the CPU's is passed off as that.
    with (
        config.patch(graph_partition=True, fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        mock.patch.object(scheduler.BaseSchedulerNode, "is_gpu", return_value=True),
    ):
        utils.set_customized_partition_wrappers(lambda function, metadata: function)
        try:
            model = example.Decoder(source)
            found, codes = utils.run_and_get_code(serve, example, model, prompts, 8, compiled=True)
        finally:
            utils.set_customized_partition_wrappers(None)
    assert found == greedy(source, prompts, 8)
    assert len(codes) == 2  # One with a prompt in it, and one that only decodes.
    for code in codes:
        assert len(re.findall(r"def partition_\d", code)) == LAYERS + 1
        # The caches are written where they are, and not in a copy of them.
        in_place = r"write_kv_cache\.default\(.*(?:, reinterpret_tensor\(arg\d+_1, .*\)){2}, "
        assert len(re.findall(in_place, code)) == LAYERS


def test_a_request_that_outgrows_the_cache_is_refused(example):
    with pytest.raises(ValueError, match="needs 2 pages, and the cache has 1"):
        serve(example, example.Decoder(tiny("llama"), pages=1), PROMPTS, 8)


def test_a_model_that_the_decoder_would_get_wrong_is_refused(example):
    source = tiny("llama")
    source.config.hidden_act = "gelu"
    with pytest.raises(ValueError, match="another activation"):
        example.Decoder(source)


@pytest.mark.network
@pytest.mark.parametrize("how", ["eager", "compiled", "emulated"])
def test_smollm2_gives_the_tokens_of_transformers(example, how):
    source = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    texts = ["The three laws of motion are", "def fibonacci(n):\n    '''Return the nth number"]
    prompts = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(texts).input_ids
    torch.compiler.reset()
    if how == "emulated":
        found, replays = serve_on_the_emulator(example, source, prompts, 30, **ROOM)
        assert replays >= 25
    else:
        found = serve(example, example.Decoder(source), prompts, 30, compiled=how == "compiled")
    assert found == greedy(source, prompts, 30)


@pytest.mark.network
def test_the_script_answers_its_question():
    command = [sys.executable, EXAMPLES / "engine.py"]
    assert "Paris" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
