"""Count how often `compare` and `tune` decide wrongly on this machine. It takes a few minutes.

Each run is a new process, which times kernels that do a known amount of the same work.
"""

import itertools
import multiprocessing
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from opstrata.bench import Results, benchmark
from opstrata.bench._results.compare import compare
from opstrata.bench._tune.decide import RuleFormat, decide
from opstrata.core import Priority, op
from opstrata.signatures import InputGenerator, set_input_generator

RUNS = 12
THRESHOLD = 0.1
# How many times each kernel computes the result.
PASSES = {"default": 10, "twin": 10, "10% faster": 9, "20% faster": 8, "30% slower": 13}
SHAPES = [{"tokens": tokens, "hidden": 4096} for tokens in (1, 64)]


@op("gate::norm")
def norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def repeating(passes: int) -> Callable[[Tensor], Tensor]:
    def kernel(x: Tensor) -> Tensor:
        for _ in range(passes - 1):
            norm.reference(x)
        return norm.reference(x)

    return kernel


class Inputs(InputGenerator):
    def generate(self, tokens: int, hidden: int) -> dict[str, Tensor]:
        return {"x": self.randn(tokens, hidden)}


set_input_generator("gate", "norm", Inputs)
for name, passes in PASSES.items():
    priority = Priority.PERFORMANT if name == "default" else Priority.PORTABLE
    norm.kernel(name, priority=priority)(repeating(passes))


def run(_: int) -> Results:
    return benchmark(norm, shapes=SHAPES, dtype="float32", device="cpu")


def as_default(results: Results, name: str) -> Results:
    """The run as if this kernel were the op's only one."""
    cases = [
        replace(case, rows=(replace(case.row(name), name="default"),)) for case in results.cases
    ]
    return replace(results, cases=tuple(cases))


def tune_chooses(results: Results, name: str) -> list[bool]:
    """For each case, whether this kernel would replace the default."""
    choices = []
    for case in results.cases:
        pair = replace(case, rows=(case.row("default"), case.row(name)))
        (decision,) = decide([(RuleFormat(norm, (), None, 0), pair)])
        choices.append(decision.kernel == name)
    return choices


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        runs = pool.map(run, range(RUNS), chunksize=1)
    pairs = list(itertools.permutations(runs, 2))
    for name in ("default", "30% slower"):
        gates = [
            compare(as_default(old, "default"), as_default(new, name), THRESHOLD)
            for old, new in pairs
        ]
        print(f"compare, {name}: fails {sum(not gate.ok for gate in gates)} of {len(pairs)} pairs")
    for name in ("twin", "10% faster", "20% faster"):
        choices = [choice for results in runs for choice in tune_chooses(results, name)]
        print(f"tune, {name}: chosen in {sum(choices)} of {len(choices)} cases")


if __name__ == "__main__":
    main()
