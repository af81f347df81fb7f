"""Leave out each wait of vLLM's steps in turn, and count how many of those the emulator catches.

    python -m opstrata.emulator --preset vllm --allow 'missing_wait:*' --allow 'early_reuse:*' \\
        scripts/engines/without_waits.py MODEL [--v1] [--speculate]

The engine starts once, with its asynchronous scheduling. A call that waits does nothing when it
comes from the line that is left out. The exit status is 1 if the unchanged engine has a race.
"""

import argparse
import functools
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from opstrata.emulator import EmulatedGpu, Hazard, Kind, current_gpu

_KINDS = (Kind.MISSING_WAIT, Kind.EARLY_REUSE)
_PROMPTS = ["The capital of France is", "one two one two one two one two", "Yes or no?"]


class Waits:
    """Notes the lines of vLLM's that wait, and passes over the one in `left_out`."""

    def __init__(self) -> None:
        self.seen: dict[str, str] = {}
        self.left_out: str | None = None

    def watch(self, stack: ExitStack) -> None:
        class Event(torch.Event):
            """The methods of torch's own class cannot be replaced."""

        cuda = torch.cuda
        stack.enter_context(mock.patch.object(torch, "Event", Event))
        for owner, names in (
            (cuda.Stream, ("wait_stream", "wait_event", "synchronize")),
            (cuda.Event, ("wait", "synchronize")),
            (Event, ("wait", "synchronize")),
            (torch.Tensor, ("record_stream",)),
            (cuda, ("synchronize",)),
            (torch.accelerator, ("synchronize",)),
        ):
            for name in names:
                watched = self._watched(getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, watched))

    def _watched(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(wait)
        def call(*args: Any, **kwargs: Any) -> Any:
            caller = inspect.getframeinfo(sys._getframe(1))
            line = f"{Path(caller.filename).name}:{caller.lineno}"
            if "vllm" in Path(caller.filename).parts:
                self.seen[line] = "".join(caller.code_context or []).strip()
            return None if line == self.left_out else wait(*args, **kwargs)

        return call


def take_findings(gpu: EmulatedGpu) -> list[Hazard]:
    torch.cuda.synchronize()
    found = [each for each in (*gpu.allowed_faults, *gpu.hazards) if each.kind in _KINDS]
    gpu.allowed_faults.clear()
    gpu.hazards.clear()
    return found


def started(given: argparse.Namespace) -> Callable[[], object]:
    """A function that serves a few requests."""
    from vllm import LLM, SamplingParams

    ngrams = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
    engine = LLM(
        given.model,
        dtype="float16",
        enforce_eager=True,
        async_scheduling=True,
        max_model_len=128,
        max_num_seqs=4,
        speculative_config=ngrams if given.speculate else None,
    )
    options = SamplingParams(temperature=0, max_tokens=6)
    return lambda: engine.generate(_PROMPTS, options, use_tqdm=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder with a tokenizer, or a name on Hugging Face")
    parser.add_argument("--v1", action="store_true", help="with the older model runner")
    parser.add_argument("--speculate", action="store_true", help="with drafts from n-grams")
    given = parser.parse_args()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = str(int(not given.v1))
    gpu, waits = current_gpu(), Waits()
    if gpu is None:
        parser.error("run it under `python -m opstrata.emulator`")
    with ExitStack() as stack:
        waits.watch(stack)
        serve = started(given)
        take_findings(gpu)  # Those of its warm-up.
        waits.seen.clear()
        serve()
        if found := take_findings(gpu):
            print("With every wait in place:", *found, sep="\n  ")
        places = {(each.kind, each.file, each.line) for each in found}
        lines, caught = dict(waits.seen), 0
        for line, code in lines.items():
            waits.left_out = line
            serve()
            new = [e for e in take_findings(gpu) if (e.kind, e.file, e.line) not in places]
            caught += bool(new)
            print(f"Without {waits.left_out}, {code}\n  {new[0] if new else 'nothing is found'}")
        print(f"{caught} of the {len(lines)} that were left out were caught.")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
