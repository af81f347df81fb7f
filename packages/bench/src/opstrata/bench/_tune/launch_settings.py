"""Search the catalogue's tables of launch settings on a GPU, the best-estimated rows first."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from opstrata.bench._results.ratios import paired_ratio
from opstrata.bench._results.records import CaseResult
from opstrata.bench._timing.estimates import estimate_contenders
from opstrata.bench._timing.interleaved import Contender
from opstrata.bench._timing.ranks import Ranks
from opstrata.bench._timing.timers import time_contenders
from opstrata.bench._tune.decide import LEAST_GAIN
from opstrata.harness.calls.case import TimedCase
from opstrata.kernels.internal import Table, as_dict, tables_used
from opstrata.platforms import get_platform
from opstrata.verify.internal import check_call

_KERNEL = "triton"
_MOST_TIMED = 3  # Of a table's rows, besides the untuned one.

Row = tuple[int, ...]


@dataclass(frozen=True)
class BetterSettings:
    """A row that is clearly faster than its table's own. Times are totals over all calls."""

    table: str
    settings: Mapping[str, int]
    before_us: float
    after_us: float


@torch.inference_mode()
def search_settings(
    measured: Sequence[tuple[TimedCase, CaseResult]], ranks: Ranks
) -> list[BetterSettings]:
    """Each table is judged on all the cases that read it, and on which its kernel was right."""
    users: dict[Table[Any], list[tuple[TimedCase, int]]] = defaultdict(list)
    for case, result in measured:
        row = result.row(_KERNEL)
        if ranks.device.type == "cuda" and row is not None and row.timing is not None:
            with tables_used() as tables, case.op.use(_KERNEL):
                case.op(**case.arguments(ranks.device))
            for table in tables:
                users[table].append((case, result.bytes))
    found = [_search(table, users[table], ranks.device) for table in ranks.share(list(users))]
    return [each for share in ranks.gather(found) for each in share if each is not None]


def _search(
    table: Table[Any], cases: list[tuple[TimedCase, int]], device: torch.device
) -> BetterSettings | None:
    """Each case comes with the bytes that its job needs."""
    untuned, *others = table.choices(get_platform(device))
    rows = _best_estimated(table, others, [case for case, _ in cases], device)[:_MOST_TIMED]
    before = 0.0
    medians, highs = dict.fromkeys(rows, 0.0), dict.fromkeys(rows, 0.0)
    for case, moved in cases:
        arguments = case.arguments(device)
        rows = [row for row in rows if _is_right(table, row, case, arguments)]
        if not rows:
            return None
        contenders = [_contender(table, row, case) for row in (untuned, *rows)]
        usual, *timings = time_contenders(contenders, arguments, moved, device).timings
        share = case.count * usual.median_us
        before += share
        for row, timing in zip(rows, timings, strict=True):
            ratio = paired_ratio(timing, usual)
            medians[row] += share * ratio.median
            highs[row] += share * ratio.high
    best = min(rows, key=medians.__getitem__)
    if highs[best] >= (1 - LEAST_GAIN) * before:
        return None
    return BetterSettings(table.name, as_dict(best), before, medians[best])


def _best_estimated(
    table: Table[Any], rows: list[Row], cases: list[TimedCase], device: torch.device
) -> list[Row]:
    """A row with no estimate comes last, so on a GPU with none they keep their order."""
    totals = dict.fromkeys(rows, 0.0)
    for case in cases:
        contenders = {row: _contender(table, row, case) for row in rows}
        costs = estimate_contenders(case, contenders, device)
        for row in rows:
            totals[row] += case.count * costs[row].us if row in costs else float("inf")
    return sorted(rows, key=totals.__getitem__)


def _is_right(table: Table[Any], row: Row, case: TimedCase, arguments: Mapping[str, Any]) -> bool:
    """It is not if it does not fit the GPU, either."""
    with table.using(row):
        return check_call(case.op, case.op.kernels[_KERNEL].function, dict(arguments)) is None


def _contender(table: Table[Any], row: Row, case: TimedCase) -> Contender:
    @contextmanager
    def context() -> Iterator[None]:
        with table.using(row), case.op.use(_KERNEL):
            yield

    return Contender(lambda arguments: partial(case.op, **arguments), context)
