"""Greedy generation with engine.py, in one call. As a script it takes that one's options."""

import sys
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parent))

from decoder import Decoder as Llama
from engine import Engine, Request, main


def generate(model: Llama, prompts: list[list[int]], steps: int, compiled: bool = False) -> Tensor:
    """The next `steps` greedy tokens of each prompt."""
    requests = [Request(prompt, steps) for prompt in prompts]
    return torch.tensor(Engine(model, compiled=compiled).run(requests), device=model.head.device)


if __name__ == "__main__":
    main()
