import json
import math
import tracemalloc
from dataclasses import dataclass
from typing import Any

import pytest

from opstrata.harness import files
from opstrata.harness.errors import UsageError

HEADER = '{"format": "opstrata.thing", "version": 1'


@dataclass(frozen=True)
class Thing:
    counts: tuple[int, ...] = ()
    hardware: dict[str, Any] | None = None
    options: dict[str, Any] | None = None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_was_saved_loads_in_any_encoding(tmp_path, encoding):
    path = tmp_path / "thing.json"
    files.save(path, "thing", {"counts": [1, 2], "options": {"cap": math.inf, "note": "\udcff"}})
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    thing = files.load(path, "thing", Thing)
    assert (thing.counts, thing.options) == ((1, 2), {"cap": math.inf, "note": "\udcff"})


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"format": "opstrata.other", "version": 1}, "but an 'opstrata.other' file"),
        ({"format": "opstrata.thing", "version": 2}, "upgrade opstrata"),
        ({"format": "opstrata.thing", "version": 1, "counts": [1, "a"]}, r"counts\[1\]"),
        ([1], "not an opstrata thing file"),
    ],
)
def test_another_file_is_refused_with_its_cause(tmp_path, document, message):
    (tmp_path / "thing.json").write_text(json.dumps(document))
    with pytest.raises(UsageError, match=message):
        files.load(tmp_path / "thing.json", "thing", Thing)


@pytest.mark.parametrize("start", ["", HEADER + ', "counts": ', HEADER + ', "hardware": {"a": '])
def test_a_huge_file_is_refused_in_little_more_than_its_own_size(tmp_path, start):
    path = tmp_path / "thing.json"
    path.write_text(start + "[" + "[]," * 4_000_000 + "[]]" + "}" * start.count("{"))
    tracemalloc.start()
    try:
        with pytest.raises(UsageError):
            files.load(path, "thing", Thing)
        assert tracemalloc.get_traced_memory()[1] < files.MAX_BYTES + 3 * path.stat().st_size
    finally:
        tracemalloc.stop()
