"""Run a whole vLLM, and exit with 0 if its greedy tokens are transformers' on the CPU.

python -m opstrata.emulator --preset vllm scripts/engines/run_vllm.py MODEL [--eager] [--speed]
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
from models import Tokens, right_tokens
from transformers import AutoConfig, AutoModelForCausalLM
from vllm import LLM, SamplingParams

_SYSTEM_PROMPT = list(range(20, 57))  # Over two of the cache's blocks, which requests then share.
PROMPTS = [[11, 420, 73], [*_SYSTEM_PROMPT, 5, 333], [*_SYSTEM_PROMPT, *range(200, 240)]]
_ANSWER_LENGTH = 10
_TIMED_TOKENS, _ROUNDS = 16, 5


def answers_of(engine: LLM, prompts: Tokens, length: int) -> Tokens:
    greedy = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    return [each.outputs[0].token_ids for each in engine.generate(requests, greedy, use_tqdm=False)]


def seconds_for_a_token(generate: Callable[[int], object]) -> float:
    """Without the prompt's, which a call for one token takes too."""
    start = time.perf_counter()
    generate(1)
    middle = time.perf_counter()
    generate(1 + _TIMED_TOKENS)
    return (time.perf_counter() - middle - (middle - start)) / _TIMED_TOKENS


def print_speed(engine: LLM, model: str) -> None:
    stock = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    prompt = torch.tensor(PROMPTS[:1])

    def by_transformers(length: int) -> None:
        stock.generate(prompt, do_sample=False, min_new_tokens=length, max_new_tokens=length)

    emulated, on_cpu = [], []
    for _ in range(_ROUNDS):
        emulated.append(seconds_for_a_token(lambda length: answers_of(engine, PROMPTS[:1], length)))
        on_cpu.append(seconds_for_a_token(by_transformers))
    ratio = statistics.median(ours / theirs for ours, theirs in zip(emulated, on_cpu, strict=True))
    print(
        f"A token takes {1e3 * statistics.median(emulated):.0f} ms, which is {ratio:.2f} times "
        f"transformers' {1e3 * statistics.median(on_cpu):.0f} ms in float32 on the CPU."
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder, or a name on Hugging Face")
    parser.add_argument("--eager", action="store_true", help="with no compiler and no CUDA graphs")
    parser.add_argument("--speed", action="store_true", help="also time a token, at batch 1")
    parser.add_argument("--gpus", type=int, default=1, help="for tensor parallelism")
    given = parser.parse_args()
    is_gemma = AutoConfig.from_pretrained(given.model).model_type.startswith("gemma")
    engine = LLM(
        given.model,
        dtype="float32" if is_gemma else "float16",  # vLLM refuses float16 for Gemma.
        enforce_eager=given.eager,
        max_model_len=128,
        max_num_seqs=4,
        skip_tokenizer_init=True,
        tensor_parallel_size=given.gpus,
    )
    # The second round finds its prompts in the prefix cache.
    answers = [answer for _ in range(2) for answer in answers_of(engine, PROMPTS, _ANSWER_LENGTH)]
    right, total = right_tokens(given.model, PROMPTS * 2, answers)
    print(f"{right} of {total} tokens are right.")
    if given.speed:
        print_speed(engine, given.model)
    return int(right < total)


if __name__ == "__main__":
    sys.exit(main())
