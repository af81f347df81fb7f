"""Judge random results by what must hold of them: their distribution, and their seeding."""

import functools
import itertools
import random
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from opstrata.harness.nesting import Arguments, leaves, replaced, tensors_of
from opstrata.harness.tensors import Results, are_identical, copies_of, copy_of
from opstrata.verify._checks.call import KernelCall, Outcome
from opstrata.verify._checks.trial import Trial
from opstrata.verify._findings import Failed, Fault, Kind, NotChecked, NotRun
from opstrata.verify._inputs.case import Case
from opstrata.verify._inputs.values import special_in
from opstrata.verify._oracle.compare import is_plain
from opstrata.verify._oracle.distribution import Comparison, Distribution
from opstrata.verify._oracle.rough import agree

_FEW_DRAWS = 8
_DRAWS_TO_LEARN = 32
_LEAST_PAIRS, _MOST_PAIRS = 64, 256
_ELEMENTS_IN_PAIRS = 2_000_000  # Large results need fewer draws.
_ENOUGH_FAILURES = 6  # Each takes hundreds of calls to prove.
_SEED_DTYPES = (torch.int32, torch.int64, torch.uint32, torch.uint64)
_NAME_THE_SEED = "an argument that is a seed must have that word in its name"


def screen(trial: Trial, case: Case, call: KernelCall, outcome: Outcome) -> None:
    """For each case of a random kernel. The first gets the whole test, and so do odd results."""
    # Only -inf has a meaning that any implementation must give it: that a choice is banned.
    has_others = any(special_in(kind) not in (None, "-inf") for _, kind in case.values)
    if trial.subject.reference is None or has_others:
        return
    draws = _Draws(trial, case, call)
    distributions = draws.distributions(_FEW_DRAWS)
    if not trial.has_tested_distribution and not all(d.is_constant for d in distributions.values()):
        _check_distribution(trial, draws)
        return
    got = draws.random_part(outcome.on_host)
    others = [draws.of_reference() for _ in range(_FEW_DRAWS)]
    for name, distribution in distributions.items():
        if distribution.looks_odd(got[name], [each[name] for each in others]):
            if trial.wrong_distributions >= _ENOUGH_FAILURES:
                raise NotRun("others had failed")
            _check_distribution(trial, draws)
            return


def check_random(trial: Trial, case: Case, call: KernelCall, outcome: Outcome) -> None:
    """The same bits for the same seed, others for another, and the reference's distribution."""
    draws = _Draws(trial, case, call)
    first = draws.of_kernel(seed=1)
    elsewhere = _Draws(trial, case, trial.call_for(case, trial.expect(case)[0])).of_kernel(seed=1)
    if not all(agree(first[name], elsewhere[name]) for name in first):
        message = "with the same seed, copies of the same tensors give other results"
        raise Failed(Fault(Kind.WRONG_SEEDING, message))
    if trial.subject.reference is not None:
        _check_distribution(trial, draws)


def _check_other_seeds(draws: "_Draws") -> None:
    first = draws.of_kernel(seed=1)
    expected = [draws.of_reference() for _ in range(_FEW_DRAWS)]
    if any(are_identical(expected[0], each) for each in expected[1:]):
        return  # It may be chance.
    seeds = range(2, 2 + _FEW_DRAWS)
    if all(are_identical(first, draws.of_kernel(seed, moves_torch=False)) for seed in seeds):
        if draws.may_have_unknown_seed:
            raise NotChecked(f"it gives the same results in each call; {_NAME_THE_SEED}")
        message = "it gives the same results for each seed"
        raise Failed(Fault(Kind.WRONG_SEEDING, message))


def _check_distribution(trial: Trial, draws: "_Draws") -> None:
    _check_other_seeds(draws)
    distributions = draws.distributions(_DRAWS_TO_LEARN)
    trial.has_tested_distribution = True
    comparisons = {name: Comparison(name, each) for name, each in distributions.items()}
    pairs = min(max(_ELEMENTS_IN_PAIRS // max(draws.elements, 1), _LEAST_PAIRS), _MOST_PAIRS)
    for seed in range(1, pairs + 1):
        got, expected = draws.of_kernel(seed), draws.of_reference()
        for name, comparison in comparisons.items():
            comparison.add(got[name], expected[name])
    for name, comparison in comparisons.items():
        if (fault := comparison.fault()) is None:
            trial.observed.has_compared = True
        elif distributions[name].is_constant and not draws.reference_uses_torchs_seed:
            raise NotChecked(
                f"the reference has a seed that could not be changed; {_NAME_THE_SEED}"
            )
        else:
            trial.wrong_distributions += 1
            raise Failed(fault)


class _Draws:
    """Calls the kernel or the reference on one case, with one seed after another.

    Attributes:
        elements: How many there are in the random results.
        reference_uses_torchs_seed: Whether it has been seen to draw from the default generator.
    """

    def __init__(self, trial: Trial, case: Case, call: KernelCall) -> None:
        self._trial, self._call = trial, call
        self._values, expected = trial.expect(case)
        native = expected.native
        self._names = [name for name in expected.random_results if is_plain(native[name].dtype)]
        self._shapes = [native[name].shape for name in self._names]
        self._reference_seed = _MOST_PAIRS  # It gets none of the kernel's.
        self.elements = sum(shape.numel() for shape in self._shapes)
        self.reference_uses_torchs_seed = False

    @property
    def may_have_unknown_seed(self) -> bool:
        """Whether no argument is known to be a seed, and some integer could be."""
        members = [each for pair in self._values.items() for _, each in leaves(*pair)]
        tensors = [each for each in members if isinstance(each, Tensor)]
        has_integer = any(type(each) is int for each in members)
        has_integer |= not all(each.is_floating_point() for each in tensors)
        return has_integer and not takes_seed(self._values)

    def of_kernel(self, seed: int, moves_torch: bool = True) -> Results:
        """Without `moves_torch`, only its own seed changes, if an argument is one."""
        self._call.refill(_with_seed(self._values, seed))
        with _seeded(1 if takes_seed(self._values) and not moves_torch else seed):
            return self.random_part(self._trial.run(self._call).on_host)

    def of_reference(self) -> Results:
        self._reference_seed += 1
        values = copies_of(_with_seed(self._values, self._reference_seed))
        with _seeded(self._reference_seed), torch.no_grad():
            before = torch.get_rng_state()
            results = self._trial.subject.run_reference(values)
            self.reference_uses_torchs_seed |= not torch.equal(before, torch.get_rng_state())
        return self.random_part(results)

    def distributions(self, count: int) -> dict[str, Distribution]:
        draws = [self.of_reference() for _ in range(count)]
        return {name: Distribution([each[name] for each in draws]) for name in draws[0]}

    def random_part(self, results: Results) -> Results:
        if [results[name].shape for name in self._names] != self._shapes:
            raise NotChecked("the shapes of its results are random too")
        part = {name: copy_of(results[name]) for name in self._names}
        # Stacked, two results are neighbours, such as a dropout's output and its mask.
        for first, second in itertools.combinations(self._names, 2):
            if part[first].shape == part[second].shape and part[first].itemsize > 1:
                part[f"stack({first}, {second})"] = torch.stack(
                    [part[first], part[second].to(part[first].dtype)]
                )
        return part


def takes_seed(arguments: Arguments) -> bool:
    return bool(_seeds_in(arguments))


def _seeds_in(arguments: Arguments) -> dict[str, Any]:
    seeds = {}
    for path, value in (each for pair in arguments.items() for each in leaves(*pair)):
        if isinstance(value, Tensor):
            is_seed = "seed" in path.lower() and value.dtype in _SEED_DTYPES
        else:
            is_number = type(value) is int and "seed" in path.lower()
            is_seed = "[" not in path and (is_number or isinstance(value, torch.Generator))
        if is_seed:
            seeds[path] = value
    return seeds


def _with_seed(arguments: Arguments, seed: int) -> dict[str, Any]:
    """With a new value, which `seed` decides, for each argument or attribute that is a seed."""
    numbers, tensors, others = random.Random(seed), tensors_of(arguments), dict[str, Any]()
    for path, value in _seeds_in(arguments).items():
        number = numbers.randrange(2**30)
        if isinstance(value, Tensor):  # Those that are equal stay so.
            tensors[path] = copy_of(value.long() % 2**30 + number, like=value, dtype=value.dtype)
        elif isinstance(value, torch.Generator):
            others[path] = torch.Generator(value.device).manual_seed(number)
        else:
            others[path] = number
    reseeded = SimpleNamespace(**replaced(arguments, tensors))
    for path, value in others.items():
        *owners, name = path.split(".")
        object.__setattr__(functools.reduce(getattr, owners, reseeded), name, value)
    return vars(reseeded)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """A launcher may draw its own seed from torch, on either device, or from Python."""
    state, gpus = random.getstate(), range(torch.cuda.device_count())
    with torch.random.fork_rng(devices=gpus if torch.cuda.is_initialized() else []):
        random.seed(seed)
        torch.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(state)
