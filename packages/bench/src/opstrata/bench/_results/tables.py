"""Results as CSV and as Markdown."""

import csv
import io
import re

from opstrata.bench._results import cells
from opstrata.bench._results.records import COMPILED, EAGER, Measurements
from opstrata.harness.text import plain

_TIMES = ("median_us", "low_us", "high_us", "host_us")


def as_csv(results: Measurements) -> str:
    stream = io.StringIO()
    writer = csv.writer(stream)
    head = ["op", "dtype", "shape", "tokens", "calls", "name", "role", "status", "selected"]
    rates = ["gbps", "share_of_copy", "speedup_over_eager", "speedup_over_compile"]
    writer.writerow([*head, *_TIMES, *rates, "note", "hardware"])
    for case in results.cases:
        for row in case.rows:
            values = [
                *(case.op, case.dtype, case.label, case.tokens, case.count),
                *(row.name, row.role, row.status, row.selected),
                *(None if case.was_busy else getattr(row.timing, name, None) for name in _TIMES),
                *(case.gbps(row), case.share_of_copy(row)),
                *(case.speedup(row, EAGER), case.speedup(row, COMPILED)),
                *(row.note, results.hardware.get("name")),
            ]
            writer.writerow(map(_csv_cell, values))
    return stream.getvalue()


def as_markdown(results: Measurements) -> str:
    columns = ["case", *cells.columns(results), "note"]
    rows = []
    for case in results.cases:
        for index, row in enumerate(case.rows):
            own = ["" if index else cells.title(case), *cells.cells(results, case, row)]
            blanks = [""] * (len(columns) - 1 - len(own))
            rows.append([*own, *blanks, plain(row.note)])
    header, *body = ("| " + " | ".join(map(_escaped, row)) + " |" for row in (columns, *rows))
    rule = "|---|---|" + "--:|" * (len(columns) - 3) + "---|"
    notes = [_escaped(plain(note)) for note in (cells.legend(results), *results.notes)]
    table = "\n".join([header, rule, *body])
    return "\n\n".join([_escaped(cells.machine(results)), table, *notes]) + "\n"


def _csv_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    if not isinstance(value, str):
        return value
    # A spreadsheet would run a cell that starts like a formula.
    text = plain(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)
