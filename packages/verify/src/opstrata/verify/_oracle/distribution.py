"""Tell whether a kernel's random results are distributed as the reference's are.

Each draw is reduced to some statistics. If the two distributions are the same, the difference d
between a statistic of the kernel's draw and of the reference's is as likely to be -d. Then the sum
of those differences exceeds t times the root of the sum of their squares with a probability under
2 exp(-t^2 / 2), whatever the distribution. So the test needs no model of it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opstrata.harness.tensors import first_index
from opstrata.verify._findings import Fault, Kind
from opstrata.verify._oracle.compare import LEAST_ROUGH_ERROR, NARROW_ROUNDINGS, ulp
from opstrata.verify._oracle.noise import unit

_MOST_EXCESS = 6.0  # The t above: a false alarm in 3 of 10^8 tests.
_MOST_EXCESS_OF_AN_ELEMENT = 7.0  # There are many more of these: 5 in 10^11.
_MOST_DEVIATIONS = 4.0  # A value is clipped to so many, so that no rare one drowns the rest.
_BLOCKS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096)


class Statistic(NamedTuple):
    """A number, or one for each element, and how far rounding alone may move it."""

    value: Tensor
    slack: Tensor


class Distribution:
    """One random result of the reference, as some draws of it show it."""

    def __init__(self, draws: Sequence[Tensor]) -> None:
        seen = torch.stack([torch.atleast_1d(each).float() for each in draws])
        self._is_finite, self._seen = seen.isfinite().all(0), seen.nan_to_num(0, 0, 0)
        self._mean, size = self._seen.mean(0), self._seen.abs().amax(0)
        self.is_constant = bool((self._seen == self._seen[0]).all())
        error = 0.0
        if draws[0].is_floating_point():
            error = max(NARROW_ROUNDINGS * unit(draws[0].dtype), LEAST_ROUGH_ERROR)
            is_rounding = self._seen.amax(0) - self._seen.amin(0) <= 1.01 * ulp(
                size, draws[0].dtype
            )
            if is_rounding.all() and not self.is_constant:  # Then the last bit is all that counts.
                error = unit(draws[0].dtype) / 64
        rounding = error * (size + size.mean(-1, keepdim=True)) / 2
        self._nearness = 2 * rounding
        self._deviation = self._seen.std(0).maximum(4 * rounding).clamp(min=1e-30)
        self._slack = rounding / self._deviation
        self._sign = self._mean.sign() + (self._mean == 0)

    def summary(self, draw: Tensor) -> dict[str, Statistic]:
        """The statistics that are cheap, each by what it says."""
        values = torch.atleast_1d(draw).float()
        scores, slack = self._scores(values), self._slack.mean()
        is_new = (self._seen - values).abs().amin(0) > self._nearness
        is_lost = self._is_finite & ~values.isfinite()
        return {
            "mean": Statistic(scores.mean(), slack),
            "mean magnitude": Statistic((scores * self._sign).mean(), slack),
            "variance": Statistic(scores.square().mean(), 3 * slack),
            "share of rare values": Statistic(is_new.float().mean(), slack / 8),
            "count of NaN and infinities": Statistic(is_lost.sum().float(), 0 * slack),
        }

    def statistics(self, draw: Tensor) -> dict[str, Statistic]:
        """Those, the correlations that a reused random number causes, and each element's own."""
        scores, slack = self._scores(torch.atleast_1d(draw).float()), self._slack
        found = self.summary(draw)
        for signs, values in (("", scores), (" in magnitude", scores * self._sign)):
            for dim in (dim for dim, size in enumerate(values.shape) if size > 1):
                product = values * values.roll(1, dim)
                what = f"correlation{signs} of neighbours along dimension {dim}"
                found[what] = Statistic(product.mean(), slack.mean())
            for block in (block for block in _BLOCKS if block < values.numel()):
                product = values.flatten()[block:] * values.flatten()[:-block]
                what = f"correlation{signs} of elements that are {block} apart"
                found[what] = Statistic(product.mean(), slack.mean())
        found["own mean"] = Statistic(scores, slack)
        found["own variance"] = Statistic(scores.square(), 3 * slack)
        return found

    def looks_odd(self, draw: Tensor, others: Sequence[Tensor]) -> bool:
        """Whether one draw stands out from further ones of the reference. It proves nothing."""
        if draw.float().nan_to_num(0, 0, 0).abs().max() > 8 * self._seen.abs().max():
            return True
        summaries = [self.summary(each) for each in others]
        for what, (value, slack) in self.summary(draw).items():
            usual = torch.stack([each[what].value for each in summaries])
            if (value - usual.mean()).abs() > slack + 8 * usual.std() + draw.numel() ** -0.5 / 2:
                return True
        return False

    def _scores(self, values: Tensor) -> Tensor:
        """How many deviations each value is from its mean."""
        scores = ((values - self._mean) / self._deviation).nan_to_num(0)
        return scores.clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS) * self._is_finite


class Comparison:
    """Adds up the differences between pairs of draws of the result `name`."""

    def __init__(self, name: str, distribution: Distribution) -> None:
        self._name, self._distribution = name, distribution
        self._count = 0
        self._sums: dict[str, Tensor] = {}
        self._squares: dict[str, Tensor] = {}
        self._slacks: dict[str, Tensor] = {}

    def add(self, kernels: Tensor, references: Tensor) -> None:
        self._count += 1
        expected = self._distribution.statistics(references)
        for what, (value, slack) in self._distribution.statistics(kernels).items():
            difference = value - expected[what].value
            self._sums[what] = self._sums.get(what, 0) + difference
            self._squares[what] = self._squares.get(what, 0) + difference.square()
            self._slacks[what] = slack

    def fault(self) -> Fault | None:
        """The first statistic that differs by more than chance and rounding explain."""
        for what, total in self._sums.items():
            most = _MOST_EXCESS_OF_AN_ELEMENT if total.ndim else _MOST_EXCESS
            explained = self._count * self._slacks[what] + most * self._squares[what].sqrt()
            differs = total.abs() > explained
            if differs.any():
                at = first_index(differs)
                name = f"{self._name}{list(at)}" if at else self._name
                message = (
                    f"over {self._count} seeds, the {what.removeprefix('own ')} of {name} is "
                    f"{'above' if total[at] > 0 else 'below'} the reference's"
                )
                return Fault(Kind.WRONG_DISTRIBUTION, message)
        return None
