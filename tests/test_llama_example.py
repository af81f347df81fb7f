"""examples/llama.py gives the greedy tokens of transformers."""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._inductor import config, scheduler, utils
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from opstrata import kernels
from opstrata.verify._emulator import probing

PATH = Path(__file__).parents[1] / "examples" / "llama.py"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 2
PROMPTS = [[5, 9, 2], list(range(40, 54))]  # The second grows past a page's end.


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(PATH)))


@pytest.fixture(scope="module")
def tiny():
    # Weights this large make attention sharp, so that a wrong position or page changes the tokens.
    sizes = {"hidden_size": 48, "intermediate_size": 80, "vocab_size": 97, "initializer_range": 0.3}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "num_hidden_layers": LAYERS}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(**sizes, **heads)).eval()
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


def test_a_tiny_model_gives_the_tokens_of_transformers(example, tiny):
    found = example.generate(example.Llama(tiny), PROMPTS, 24)
    assert found.tolist() == greedy(tiny, PROMPTS, 24)
    assert len(found.unique()) > 10


def test_the_triton_kernels_give_the_same_tokens(example, tiny):
    model, prompts = example.Llama(tiny), [PROMPTS[0], [7]]
    with probing(), torch.no_grad():
        assert kernels.silu_and_mul.explain(torch.ones(2)).selected == "triton"
        found = example.generate(model, prompts, 3)
    assert found.tolist() == greedy(tiny, prompts, 3)


def test_compiled_it_is_one_graph_split_at_attention(example, tiny):
    torch.compiler.reset()
    # Inductor partitions only GPU work, so the CPU's is passed off as that.
    with (
        config.patch(graph_partition=True, fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        mock.patch.object(scheduler.BaseSchedulerNode, "is_gpu", return_value=True),
    ):
        utils.set_customized_partition_wrappers(lambda function, metadata: function)
        try:
            model = example.Llama(tiny)
            found, (code,) = utils.run_and_get_code(example.generate, model, PROMPTS, 8, True)
        finally:
            utils.set_customized_partition_wrappers(None)
    assert found.tolist() == greedy(tiny, PROMPTS, 8)
    assert len(re.findall(r"def partition_\d", code)) == LAYERS + 1
    # The caches are written where they are, and not in a copy of them.
    assert len(re.findall(r"write_kv_cache\.default\(.*, arg\d+_1, arg\d+_1, ", code)) == LAYERS


def test_a_request_that_outgrows_the_cache_is_refused(example, tiny):
    with pytest.raises(ValueError, match="needs 4 pages, and the cache has 3"):
        example.generate(example.Llama(tiny, pages=3), PROMPTS, 8)


@pytest.mark.network
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_smollm2_gives_the_tokens_of_transformers(example, compiled):
    source = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    texts = ["The three laws of motion are", "def fibonacci(n):\n    '''Return the nth number"]
    prompts = AutoTokenizer.from_pretrained(SMOLLM2)(texts).input_ids
    torch.compiler.reset()
    found = example.generate(example.Llama(source), prompts, 40, compiled)
    assert found.tolist() == greedy(source, prompts, 40)


@pytest.mark.network
def test_the_script_answers_its_question():
    done = subprocess.run([sys.executable, PATH], capture_output=True, text=True, check=True)
    assert "Paris" in done.stdout
