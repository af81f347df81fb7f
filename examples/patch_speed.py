"""Greedy decoding with and without `patch_model`, interleaved token by token in one run.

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


def decode(model: Any, ids: torch.Tensor) -> Iterator[tuple[int, float]]:
    """Each token, and the seconds that it took."""
    cache = None
    while True:
        start = time.perf_counter()
        out = model(ids, past_key_values=cache, use_cache=True)
        cache, ids = out.past_key_values, out.logits[:, -1:].argmax(-1)
        yield int(ids), time.perf_counter() - start


@torch.no_grad()
def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    patched = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    print(patch_model(patched))
    ids = AutoTokenizer.from_pretrained(name)("A history of tea:", return_tensors="pt").input_ids

    steps = []
    for _ in range(RUNS):
        first, second = decode(stock, ids), decode(patched, ids)
        steps += [(next(first), next(second)) for _ in range(TOKENS)]
    same = all(a == b for (a, _), (b, _) in steps)
    low, ratio, high = statistics.quantiles([a / b for (_, a), (_, b) in steps], n=4)
    before, after = (1 / statistics.median(step[i][1] for step in steps) for i in (0, 1))
    print(f"same tokens: {same}; tokens a second: {before:.1f} stock, {after:.1f} patched")
    print(f"speed-up {ratio:.3f}, quartiles {low:.3f} to {high:.3f}, over {len(steps)} tokens")


if __name__ == "__main__":
    main(*sys.argv[1:])
