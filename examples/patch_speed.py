"""Decode and prefill with and without `patch_model`, the two models taking turns in one run.

python examples/patch_speed.py [MODEL]
"""

import copy
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from opstrata.kernels import patch_model

TOKENS = 64
RUNS = 5
PROMPT_TOKENS = 256
PROMPTS = 20

Step = tuple[int, float]  # A greedy token, and the seconds that it took.


def decode(model: Any, ids: torch.Tensor) -> Iterator[Step]:
    """Each token after the prompt `ids`."""
    cache = None
    while True:
        start = time.perf_counter()
        out = model(ids, past_key_values=cache, use_cache=True)
        cache, ids = out.past_key_values, out.logits[:, -1:].argmax(-1)
        yield int(ids), time.perf_counter() - start


def prefill(model: Any, ids: torch.Tensor) -> Iterator[Step]:
    """The first token after the prompt `ids`, again and again."""
    while True:
        start = time.perf_counter()
        token = model(ids, logits_to_keep=1).logits.argmax(-1)
        yield int(token), time.perf_counter() - start


def take_turns(stock: Iterator[Step], patched: Iterator[Step], n: int) -> list[tuple[Step, Step]]:
    """`n` steps of each. They swap places, since the second finds the weights in the cache."""
    pairs = []
    for turn in range(n):
        if turn % 2:
            of_patched, of_stock = next(patched), next(stock)
        else:
            of_stock, of_patched = next(stock), next(patched)
        pairs.append((of_stock, of_patched))
    return pairs


def report(phase: str, pairs: list[tuple[Step, Step]]) -> None:
    """Print the median times, and the ratios of neighbouring steps."""
    same = all(a == b for (a, _), (b, _) in pairs)
    low, ratio, high = statistics.quantiles([a / b for (_, a), (_, b) in pairs], n=4)
    before, after = (1000 * statistics.median(pair[i][1] for pair in pairs) for i in (0, 1))
    print(f"{phase}: same tokens: {same}; {before:.1f} ms stock, {after:.1f} ms patched")
    print(f"  speed-up {ratio:.3f}, quartiles {low:.3f} to {high:.3f}, over {len(pairs)} steps")


@torch.no_grad()
def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    patched = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    print(patch_model(patched))
    ids = AutoTokenizer.from_pretrained(name)("A history of tea:", return_tensors="pt").input_ids

    pairs = []
    for _ in range(RUNS):
        pairs += take_turns(decode(stock, ids), decode(patched, ids), TOKENS)
    report("decode", pairs)
    prompt = ids.repeat(1, PROMPT_TOKENS)[:, :PROMPT_TOKENS]
    report("prefill", take_turns(prefill(stock, prompt), prefill(patched, prompt), PROMPTS))


if __name__ == "__main__":
    main(*sys.argv[1:])
