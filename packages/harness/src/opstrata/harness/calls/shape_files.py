"""Shapes in a JSON or a CSV file, as people and spreadsheets save them."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable
from typing import Any

from opstrata.harness.calls.shapes import (
    MAX_SHAPES,
    Keys,
    Shape,
    check_count,
    from_objects,
    header_of,
    normal,
    value_of,
    whole_number,
)
from opstrata.harness.errors import UsageError
from opstrata.harness.files import read_text
from opstrata.harness.writing import PathLike
from opstrata.platforms.internal import nearest

MAX_BYTES = 2**20
# A spreadsheet's errors, such as #DIV/0! and ####, are values that went missing.
_COMMENT = re.compile(r"#(?![A-Z][A-Z/0]*[!?]?$|##+$)")
_REMARKS = re.compile(r"#|id|model|(\w+_)?(case|comment|description|label|name|note|remark)s?")
_TOTAL = re.compile(r"((grand_|sub_?)?totals?|sum):?")
_MOST_ROWS = 2 * MAX_SHAPES  # With titles, totals and repeated headers.

Row = list[str]
Table = list[tuple[int, Row]]  # With each row's number in the file.


def from_file(path: PathLike, keys: Keys, say: Callable[[str], None]) -> list[Shape]:
    """`say` is told of each row that is left out."""
    text = read_text(path, MAX_BYTES)
    if "\0" in text:
        raise UsageError(f"{path} is not text; save it as CSV or JSON in UTF-8")
    is_json = str(path).lower().endswith(".json") or re.match(r"\s*(\{|\[\s*[{\]])", text)
    shapes = _from_json(text, path, keys) if is_json else _from_csv(text, path, keys, say)
    if not shapes:
        raise UsageError(f"{path} holds no shapes")
    check_count(len(shapes))
    return shapes


def _from_json(text: str, path: PathLike, keys: Keys) -> list[Shape]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        names = [name for name, _ in pairs]
        if len(set(names)) < len(names):
            raise ValueError(f"an object has a key twice: {', '.join(names)}")
        return dict(pairs)

    try:
        data = json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    if isinstance(data, dict) and [normal(name) for name in data] == ["shapes"]:
        (data,) = data.values()
    return from_objects(data, keys, path)


def _from_csv(text: str, path: PathLike, keys: Keys, say: Callable[[str], None]) -> list[Shape]:
    table = _table_from_its_header(text, path, keys)
    if not table:
        return []
    (number, names), *rows = table
    named = [index for index, name in enumerate(names) if name]
    columns = [index for index in named if not _is_remark(names[index], keys)]
    header = header_of([names[index] for index in columns], keys, f"{path}, row {number}")
    shapes: list[Shape] = []
    section = 0  # Where the rows since the last total begin.
    for number, row in rows:
        where = f"{path}, row {number}"
        if list(map(normal, row)) == list(map(normal, names)):  # Files that were joined.
            continue
        if joined := [cell for cell in row if re.search(r"\n.*\d\s*[,;\t|]", cell)]:
            start = number - joined[0].count("\n")
            raise UsageError(f"{path}, row {start}: a quote is not closed, and hides the next rows")
        in_columns = [row[index] if index < len(row) else "" for index in columns]
        cells = dict(zip(header, in_columns, strict=True))
        if any(_TOTAL.fullmatch(normal(cell)) for cell in row):
            if _adds_up(cells, shapes[section:]) or _adds_up(cells, shapes):
                say(f"{where} is the total of the rows above it, and is left out")
                section = len(shapes)
                continue
        if stray := [cell for index, cell in enumerate(row) if cell and index not in named]:
            raise UsageError(f"{where}: {stray[0]!r:.40} is in a column that has no name")
        shapes.append({key: value_of(cell, key, keys, where) for key, cell in cells.items()})
    return shapes


def _adds_up(cells: dict[str, str], shapes: list[Shape]) -> bool:
    """Whether these cells hold a number, and each is the sum of its column in those shapes."""
    numbers = {key: cell for key, cell in cells.items() if cell and not cell[0].isalpha()}
    try:
        sums = [whole_number(cell) == sum(s[key] for s in shapes) for key, cell in numbers.items()]
    except (ValueError, TypeError):
        return False
    return bool(shapes and sums) and all(sums)


def _table_from_its_header(text: str, path: PathLike, keys: Keys) -> Table:
    """The header is the first of the rows that name the most keys, under any delimiter."""
    starts = []
    for delimiter in ",;\t|":
        table = _rows(text, delimiter, path, keys)
        starts += [
            (_likeness(row, keys), index, table) for index, (_, row) in enumerate(table[:20])
        ]
    if not starts:
        return []
    score, header_index, table = max(starts, key=lambda start: (start[0], -start[1]))
    number = table[header_index][0]
    if not score:
        raise UsageError(f"{path}, row {number}: expected a header that names {', '.join(keys)}")
    if len(table) > _MOST_ROWS:
        raise UsageError(f"{path} has too many rows; the limit is {MAX_SHAPES} shapes")
    for line, row in table[:header_index]:
        if all(cell.replace(".", "").isdigit() for cell in row if cell):
            raise UsageError(f"{path}, row {line}: sizes come before the header in row {number}")
    return table[header_index:]


def _rows(text: str, delimiter: str, path: PathLike, keys: Keys) -> Table:
    """Those that are neither empty nor comments."""
    stream = io.StringIO(text.rstrip("\x1a"), newline=None)
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    filled = ((number, row) for number, row in rows if any(row) and not _is_comment(row, keys))
    try:
        return list(itertools.islice(filled, _MOST_ROWS + 1))
    except csv.Error as error:
        raise UsageError(f"{path}, row {reader.line_num}: {error}") from None


def _is_comment(row: Row, keys: Keys) -> bool:
    if not _COMMENT.match(row[0]):
        return False
    return not any(cell[:1].isdigit() or normal(cell) in keys for cell in row)


def _is_remark(column: str, keys: Keys) -> bool:
    return normal(column) not in keys and _REMARKS.fullmatch(normal(column)) is not None


def _likeness(row: Row, keys: Keys) -> float:
    """To a header. A misspelt key counts half."""
    names = [normal(cell) for cell in row if cell and not cell[0].isdigit()][:64]
    near = [name for name in names if name not in keys and nearest(name, keys)]
    return sum(name in keys for name in names) + len(near) / 2
