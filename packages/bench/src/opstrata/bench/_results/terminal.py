"""Results as one plain table, which stays aligned in a log or a pipe."""

import textwrap

from opstrata.bench._results import cells
from opstrata.bench._results.records import Measurements
from opstrata.harness.text import aligned, plain


def as_text(results: Measurements) -> str:
    table = [cells.cells(results, case, row) for case in results.cases for row in case.rows]
    header, *body = aligned([cells.columns(results), *table])
    lines, remaining = [cells.machine(results), "", f"  {header}"], iter(body)
    for case in results.cases:
        lines.append(cells.title(case))
        lines += [f"  {next(remaining)}  {plain(row.note)}".rstrip() for row in case.rows]
    lines.append("")
    for paragraph in (cells.legend(results), *results.notes):
        lines += textwrap.wrap(plain(paragraph), 80)
    return "\n".join(lines)
