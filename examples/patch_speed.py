"""Greedy decoding with and without `patch_model`, interleaved in one run.

python examples/patch_speed.py [MODEL]
"""

import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from opstrata.kernels import patch_model

TOKENS = 32
PAIRS = 12


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(name)("A short history of tea:", return_tensors="pt")

    def decode(patched: bool) -> tuple[float, list[int]]:
        patch = patch_model(model) if patched else None
        start = time.perf_counter()
        out = model.generate(
            **prompt, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS
        )
        seconds = time.perf_counter() - start
        if patch is not None:
            patch.undo()
        return TOKENS / seconds, out[0].tolist()

    same = decode(patched=False)[1] == decode(patched=True)[1]
    orders = [(False, True), (True, False)] * (PAIRS // 2)
    pairs = [{patched: decode(patched)[0] for patched in order} for order in orders]
    low, ratio, high = statistics.quantiles([pair[True] / pair[False] for pair in pairs], n=4)
    stock, patched = (statistics.median(pair[each] for pair in pairs) for each in (False, True))
    print(f"same tokens: {same}; tokens a second: {stock:.1f} stock, {patched:.1f} patched")
    print(f"speed-up {ratio:.3f}, quartiles {low:.3f} to {high:.3f}, over {PAIRS} pairs")


if __name__ == "__main__":
    main(*sys.argv[1:])
