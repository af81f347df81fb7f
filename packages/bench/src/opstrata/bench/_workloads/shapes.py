"""Shapes as people type them: in `--shape` flags, or in a JSON or CSV file."""

import codecs
import csv
import difflib
import io
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from opstrata.verify import _files
from opstrata.verify._errors import UsageError, unknown

MAX_BYTES = 2**20
MAX_SHAPES = 4096
# A spreadsheet's errors, such as #DIV/0! and ####, are values that went missing.
_COMMENT = re.compile(r"#(?![A-Z][A-Z/0]*[!?]?$|##+$)")
_REMARKS = re.compile(r"#|id|model|(\w+_)?(case|comment|description|label|name|note|remark)s?")
# The name of a row that a spreadsheet has worked out from the others.
_SUMMARY = re.compile(r"((grand_|sub_?)?totals?|sum|average|mean|median):?")
_MOST_ROWS = 2 * MAX_SHAPES  # With titles, totals and repeated headers.

Shape = dict[str, Any]
# Each key that a shape may have, with a value of the right type.
Keys = Mapping[str, Any]


def from_flags(flags: Iterable[str], keys: Keys) -> list[Shape]:
    """Every combination of the values in flags such as `tokens=1,512`."""
    values: dict[str, list[Any]] = {}
    for flag in flags:
        where, (name, equals, text) = f"--shape {flag}", flag.partition("=")
        if not equals or "=" in text:
            raise UsageError(f"{where}: write one key in each --shape, as in --shape tokens=1,512")
        if re.search(r"\d,0\d", text):
            raise UsageError(f"{where}: commas separate values; write 4096, and not 4,096")
        key = _key(name, keys, where)
        values.setdefault(key, []).extend(_value(v, key, keys, where) for v in text.split(","))
    return combine(values)


def from_file(path: _files.PathLike, keys: Keys) -> list[Shape]:
    text = _decode(_files.read_bytes(path, MAX_BYTES), path)
    is_json = str(path).lower().endswith(".json") or re.match(r"\s*(\{|\[\s*[{\]])", text)
    shapes = _from_json(text, path, keys) if is_json else _from_csv(text, path, keys)
    if not shapes:
        raise UsageError(f"{path} holds no shapes")
    check_count(len(shapes))
    return shapes


def from_objects(objects: Any, keys: Keys, source: object) -> list[Shape]:
    """One mapping or a list of them. A value that is a list gives a shape for each member."""
    shapes: list[Shape] = []
    for number, item in enumerate(objects if isinstance(objects, list | tuple) else [objects], 1):
        where = f"{source}, shape {number}"
        if not isinstance(item, Mapping) or not item:
            raise UsageError(f'{where}: expected sizes such as {{"tokens": 1}}, got {item!r:.40}')
        values = {}
        for key, given in zip(_header(list(item), keys, where), item.values(), strict=True):
            several = isinstance(given, list) and not isinstance(keys[key], list | tuple)
            members = given if several and given else [given]
            values[key] = [_value(member, key, keys, where) for member in members]
        shapes += combine(values)
        check_count(len(shapes))
    return shapes


def combine(values: Mapping[str, Sequence[Any]]) -> list[Shape]:
    check_count(math.prod(map(len, values.values())))
    return [dict(zip(values, row, strict=True)) for row in itertools.product(*values.values())]


def whole_number(value: Any) -> int:
    """Raises ValueError, with the cause, for all that is not plainly a size."""
    text = unicodedata.normalize("NFKC", str(value)).strip()
    if isinstance(value, str) and re.fullmatch(r"\d{1,3}([.,' ]\d{3})+([.,]0+)?", text):
        raise ValueError(f"{text!r} is ambiguous; write one whole number with no separators")
    text = re.sub(r",(0{1,2})$", r".\1", text)  # A decimal comma.
    if re.fullmatch(r"\+?\d[\d_]{0,30}(\.\d*)?([eE][+-]?\d{1,2})?", text):
        number = Decimal(text)
        if number == number.to_integral_value():
            return int(number)
    raise ValueError(f"{value!r:.40} is not a whole number of 0 or more")


def check_count(count: int) -> None:
    if count > MAX_SHAPES:
        raise UsageError(f"that makes {count} shapes, and the limit is {MAX_SHAPES}")


def _decode(content: bytes, path: object) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    if b"\0" in content:
        raise UsageError(f"{path} is not text; save it as CSV or JSON in UTF-8")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def _from_json(text: str, path: _files.PathLike, keys: Keys) -> list[Shape]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        names = [name for name, _ in pairs]
        if len(set(names)) < len(names):
            raise ValueError(f"an object has a key twice: {', '.join(names)}")
        return dict(pairs)

    try:
        data = json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    if isinstance(data, dict) and [_normal(name) for name in data] == ["shapes"]:
        (data,) = data.values()
    return from_objects(data, keys, path)


def _from_csv(text: str, path: _files.PathLike, keys: Keys) -> list[Shape]:
    def rows_by(delimiter: str) -> list[tuple[int, list[str]]]:
        stream = io.StringIO(text.rstrip("\x1a"), newline=None)
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
        rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        filled = ((n, row) for n, row in rows if any(row) and not is_comment(row))
        try:
            return list(itertools.islice(filled, _MOST_ROWS + 1))
        except csv.Error as error:
            raise UsageError(f"{path}, row {reader.line_num}: {error}") from None

    def is_comment(row: list[str]) -> bool:
        if not _COMMENT.match(row[0]):
            return False
        return not any(cell[:1].isdigit() or _normal(cell) in keys for cell in row)

    def likeness(row: list[str]) -> float:
        names = [_normal(cell) for cell in row if cell and not cell[0].isdigit()][:64]
        near = [n for n in names if n not in keys and difflib.get_close_matches(n, keys)]
        return sum(name in keys for name in names) + len(near) / 2

    # The header is the first of the rows that name the most keys, under any delimiter.
    tables = [rows_by(delimiter) for delimiter in ",;\t|"]
    starts = []
    for table in tables:
        starts += [(likeness(row), index, table) for index, (_, row) in enumerate(table[:20])]
    if not starts:
        return []
    score, header_index, table = max(starts, key=lambda start: (start[0], -start[1]))
    number, names = table[header_index]
    above, rows = table[:header_index], table[header_index + 1 :]
    if not score:
        raise UsageError(f"{path}, row {number}: expected a header that names {', '.join(keys)}")
    if len(above) + 1 + len(rows) > _MOST_ROWS:
        raise UsageError(f"{path} has too many rows; the limit is {MAX_SHAPES} shapes")
    for line, row in above:
        if all(cell.replace(".", "").isdigit() for cell in row if cell):
            raise UsageError(f"{path}, row {line}: sizes come before the header in row {number}")
    named = [index for index, name in enumerate(names) if name]

    columns = [
        i for i in named if likeness([names[i]]) == 1 or not _REMARKS.fullmatch(_normal(names[i]))
    ]
    header = _header([names[index] for index in columns], keys, f"{path}, row {number}")
    shapes = []
    for number, row in rows:
        where = f"{path}, row {number}"
        if list(map(_normal, row)) == list(map(_normal, names)):  # Files that were joined.
            continue
        if any(_SUMMARY.fullmatch(_normal(cell)) for cell in _labels(row, columns, header, keys)):
            continue
        if joined := [cell for cell in row if re.search(r"\n.*\d\s*[,;\t|]", cell)]:
            start = number - joined[0].count("\n")
            raise UsageError(f"{path}, row {start}: a quote is not closed, and hides the next rows")
        if stray := [cell for index, cell in enumerate(row) if cell and index not in named]:
            raise UsageError(f"{where}: {stray[0]!r:.40} is in a column that has no name")
        cells = [row[index] if index < len(row) else "" for index in columns]
        shapes.append({k: _value(c, k, keys, where) for k, c in zip(header, cells, strict=True)})
    return shapes


def _labels(row: list[str], columns: list[int], header: list[str], keys: Keys) -> list[str]:
    """The cells in which a word can only be the row's name, and no value of an option."""
    texts = [index for index, key in zip(columns, header, strict=True) if type(keys[key]) is str]
    return [cell for index, cell in enumerate(row) if cell[:1].isalpha() and index not in texts]


def _normal(name: object) -> str:
    """`Head Size`, `head-size` and `headSize` are all `head_size`."""
    text = unicodedata.normalize("NFKC", str(name)).strip("\ufeff\u200b \t")
    text = text.lstrip("# ") or text  # numpy writes its header as a comment.
    return re.sub(r"[\s-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text)).lower()


def _key(name: object, keys: Keys, where: str) -> str:
    if (exact := str(name).strip()) in keys:
        return exact
    for key in keys:
        if _normal(key).replace("_", "") == _normal(name).replace("_", ""):
            return key
    raise UsageError(f"{where}: {unknown('shape key', exact[:40], keys)}")


def _header(names: Sequence[object], keys: Keys, where: str) -> list[str]:
    header = [_key(name, keys, where) for name in names]
    for key in header:
        if header.count(key) > 1:
            raise UsageError(f"{where}: {key} is given twice")
    return header


def _value(value: Any, key: str, keys: Keys, where: str) -> Any:
    example, text = keys[key], str(value).strip()
    try:
        if not text:
            raise ValueError("the value is missing")
        if type(example) is int or (example is None and isinstance(value, str)):
            return whole_number(value)
        if not isinstance(value, str):
            return value
        if isinstance(example, bool):
            if text.lower() not in ("true", "false", "1", "0"):
                raise ValueError(f"{text!r:.40} is neither true nor false")
            return text.lower() in ("true", "1")
        return float(text) if isinstance(example, float) else text
    except ValueError as error:
        raise UsageError(f"{where}: {key}: {error}") from None
