import json
import warnings
from pathlib import Path

import pytest
import torch
from torch import Tensor

from opstrata.core import load_profile, op
from opstrata.platforms import Platform, use_platform

SAMPLE = Path(__file__).parent / "samples" / "profile-v1.json"


@op("profiled::f")
def f(x: Tensor) -> Tensor:
    return x * 0


f.kernel("usual", priority=200)(lambda x: x * 0 + 1)
f.kernel("small")(lambda x: x * 0 + 2)


@pytest.fixture(autouse=True)
def _hardware():
    with use_platform(Platform("cpu", "Sample CPU")):
        yield


@pytest.fixture
def edited(tmp_path):
    def edit(rule=None, **changes):
        document = json.loads(SAMPLE.read_text())
        document["rules"][0].update(rule or {})
        (tmp_path / "p.json").write_text(json.dumps({**document, **changes}))
        return tmp_path / "p.json"

    return edit


def served(*shape, dtype=torch.float32):
    x = torch.ones(*shape, 2, dtype=dtype)
    (number,) = {call(x).max().item() for call in (f, f, f.overload)}
    name = ["reference", "usual", "small"][int(number)]
    assert f.explain(x).selected == name
    return name


def test_a_version_1_profile_decides_by_dtype_and_token_count():
    assert served(1) == "usual"
    load_profile(SAMPLE)
    found = [served(tokens) for tokens in (1, 8, 9, 99, 100, 5000)]
    assert found == ["small", "small", "usual", "usual", "reference", "reference"]
    assert [served(), served(2, 4), served(3, 3)] == ["small", "small", "usual"]
    assert served(1, dtype=torch.half) == "usual"
    assert f"the profile {SAMPLE} (0 to 8 tokens)" in str(f.explain(torch.ones(1, 2)))
    load_profile(None)
    assert served(1) == "usual"


def test_use_and_the_environment_beat_a_profile(monkeypatch):
    load_profile(SAMPLE)
    with f.use("usual"):
        assert served(1) == "usual"
    monkeypatch.setenv("OPSTRATA_KERNELS", "profiled::f=reference")
    load_profile(SAMPLE)
    assert served(1) == "reference"


def test_a_profile_prepares_its_winner(ns, edited):
    @op(f"{ns}::g")
    def g(x: Tensor) -> Tensor:
        return x * 0

    ready = []
    g.kernel("small", when=lambda x: bool(ready), prepare=ready.append)(lambda x: x * 2)
    assert g(torch.ones(1)).item() == 0
    load_profile(edited({"op": g.name}))
    assert g.explain(torch.ones(1)).selected == "small"
    ready.clear()
    assert ([g(torch.ones(1)).item() for _ in range(3)], len(ready)) == ([2, 2, 2], 1)


def test_a_profile_prepares_for_the_first_number_and_not_for_each(ns, edited):
    @op(f"{ns}::g")
    def g(x: Tensor, temperature: float, in_logs: bool = False) -> Tensor:
        return x * 0

    ready = []
    g.kernel(
        "small",
        when=lambda x, *options: options in ready,
        prepare=lambda x, *options: ready.append(options),
    )(lambda x, temperature, in_logs: x * 2)
    load_profile(edited({"op": g.name}))
    assert [g(torch.ones(1), t).item() for t in (0.5, 0.6, 0.7, 0.5)] == [2, 0, 0, 2]
    assert g.explain(torch.ones(1), 0.8).selected == "reference"
    assert g(torch.ones(1), 0.6, True).item() == 2
    assert ready == [(0.5, False), (0.6, True)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hardware": {"kind": "cuda", "name": "NVIDIA H100"}}, "measured on NVIDIA H100"),
        ({"rule": {"kernel": "gone"}}, "names 'gone'"),
    ],
)
def test_a_profile_that_does_not_fit_warns_once_and_leaves_the_defaults(edited, changes, message):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load_profile(edited(**changes))
        assert served(1) == served(2, 2) == "usual"
    assert len(caught) == 1
    assert message in str(caught[0].message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "format version 2.*upgrade"),
        ({"version": "1"}, "damaged"),
        ({"format": "opstrata.results"}, "its format is 'opstrata.results'"),
        ({"rules": [3]}, "damaged"),
        ({"rule": {"max_tokens": "8"}}, "max_tokens"),
        ({"rule": {"min_tokens": 9}}, "below min_tokens"),
        ({"rule": {"dtypes": {"x": 1}}}, "damaged"),
    ],
)
def test_a_damaged_profile_raises_and_keeps_the_one_in_use(edited, changes, message):
    load_profile(SAMPLE)
    with pytest.raises(ValueError, match=message):
        load_profile(edited(**changes))
    assert served(1) == "small"


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff\xfe\x00", SAMPLE.read_bytes()[:200]])
def test_a_file_that_is_not_a_profile_is_named(tmp_path, content):
    (tmp_path / "p.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"p\.json is damaged"):
        load_profile(tmp_path / "p.json")


def test_text_in_a_profile_is_never_executed(edited):
    load_profile(edited({"token_argument": "(1 / 0)"}))
    assert served(1) == "usual"
