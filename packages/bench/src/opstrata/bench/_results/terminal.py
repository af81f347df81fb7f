"""Results as one plain table, which stays aligned in a log or a pipe."""

import textwrap
from collections.abc import Sequence

from opstrata.bench._results import cells
from opstrata.bench._results.records import Measurements
from opstrata.verify._text import plain


def aligned(rows: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """The first `left` columns are text and the rest figures. A row may stop early."""
    count = max(map(len, rows), default=0)
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(count)]
    return [
        "  ".join(
            cell.ljust(widths[i]) if i < left else cell.rjust(widths[i])
            for i, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]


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
