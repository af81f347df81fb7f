"""The example runs as it was given, and no tensor in it escapes being watched and copied."""

import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from launchers import randn

from opstrata.verify import verify


def reverse(x, out, step=32):
    """In place, each later step reads what an earlier one wrote."""
    for start in range(0, x.shape[1], step):
        out[:, start : start + step] = x.flip(-1)[:, start : start + step]


def reverse_reference(x, out):
    out.copy_(x.flip(-1))


def verified(function, example, reference, **options):
    return verify(function, example=example, reference=reference, **{"quick": True, **options})


@pytest.mark.parametrize("reference", [reverse_reference, None])
def test_one_tensor_twice_is_an_in_place_call(reference):
    x = randn(5, 64)
    assert verified(reverse, (x, x.clone()), reference).ok
    (failure,) = verified(reverse, (x, x), reference).failures
    assert failure.case.endswith("example")
    assert verified(reverse_reference, (x, x), reference).ok
    assert torch.equal(x, randn(5, 64))


def test_it_stays_in_place_at_other_sizes():
    x = randn(5, 32)
    assert verified(reverse, (x, x), reverse_reference, case="example").ok
    (failure,) = verified(reverse, (x, x), reverse_reference, case="x_dim1=33 in-place").failures
    assert failure.message.startswith("where out is x")


@pytest.mark.exhaustive
def test_a_whole_run_finds_that_and_its_script_repeats_it(tmp_path, monkeypatch):
    x = randn(5, 32)
    (failure,) = verified(reverse, (x, x), reverse_reference, quick=False).failures
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("planted")), prepend=os.pathsep)
    failure.save_script(tmp_path / "again.py")
    done = subprocess.run([sys.executable, tmp_path / "again.py"], capture_output=True, check=False)
    assert (done.returncode, b"where out is x" in done.stdout) == (1, True), done.stderr


def test_views_overlap_and_start_where_they_did():
    seen = []

    def noting(x, out):
        seen.append((x.data_ptr() % 16, out.data_ptr() - x.data_ptr()))
        reverse_reference(x, out)

    whole = randn(6, 64).flatten()
    example = whole[1:321].view(5, 64), whole[33:353].view(5, 64)
    assert verified(noting, example, reverse_reference, case="example").ok
    assert seen[-1] == (4, 128)


def test_sharing_may_change_what_the_reference_itself_gives():
    def both(x, y):
        x += 1
        y *= 2

    def backwards(x, y):
        y *= 2
        x += 1

    x = randn(4, 8)
    assert verified(both, (x, x), both).ok
    assert not verified(backwards, (x, x), both).ok


class Plain:
    def __init__(self):
        self.keys, self.scale = torch.zeros(16, 8), torch.full((8,), 2.0)


class WithSlots:
    __slots__ = ("keys", "scale")
    __init__ = Plain.__init__


class Module(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(16, 8))
        self.scale = torch.nn.Parameter(torch.full((8,), 2.0))


class Circular:
    def __init__(self):
        self.layers = [Plain()]
        self.layers[0].owner = self

    keys = property(lambda self: self.layers[0].owner.layers[0].keys)
    scale = property(lambda self: self.layers[0].scale)


class Table(dict):
    keys = property(lambda self: self["keys"])
    scale = property(lambda self: self["scale"])

    def __init__(self):
        self.update(vars(Plain()))


class WithViews:
    def __init__(self):
        self.both, self.scale = torch.zeros(2, 16, 8), torch.full((8,), 2.0)
        self.keys, self.also_scale, self.lock = self.both[1], self.scale, threading.Lock()


def store(key, cache, sign=1, spoils_scale=False):
    cache.keys[: len(key)] = sign * key * cache.scale
    if spoils_scale:
        cache.scale.data.neg_()
    return key + 1


@pytest.mark.parametrize("make", [Plain, WithSlots, Module, Circular, Table, WithViews])
@pytest.mark.parametrize(
    ("bug", "kinds"),
    [({}, []), ({"sign": -1}, ["wrong values"]), ({"spoils_scale": True}, ["changed input"])],
)
def test_the_tensors_in_any_object_are_watched_and_copied(make, bug, kinds):
    cache = make()
    if make is Table and kinds:  # A dict that is written is compared whole.
        kinds = ["wrong values"]
    report = verified(
        lambda key, cache: store(key, cache, **bug),
        (randn(5, 8), cache),
        lambda key, cache: store(key, cache),
    )
    assert ([failure.kind for failure in report.failures], report.ok) == (kinds, not kinds)
    assert (cache.keys.abs().sum(), cache.scale.sum()) == (0, 16)


def test_a_view_in_an_object_stays_a_view():
    def by_the_whole(key, cache):
        cache.both[1, : len(key)] = key * cache.also_scale
        return key + 1

    assert verified(by_the_whole, (randn(5, 8), WithViews()), store).ok


@pytest.mark.parametrize(("step", "is_ok"), [(1, True), (2, False)])
def test_an_objects_other_state_is_copied_and_compared_where_the_reference_changes_it(step, is_ok):
    class Counting(Plain):
        def __init__(self):
            super().__init__()
            self.state, self.write = SimpleNamespace(length=3, launches=0), self.append

        def append(self, key, step):
            self.keys[self.state.length] = key.sum(0)
            self.state.length += step

    def launcher(key, cache):
        cache.state.launches += 1
        cache.write(key, step)

    cache = Counting()
    report = verified(launcher, (randn(5, 8), cache), lambda key, cache: cache.append(key, 1))
    assert (report.ok, vars(cache.state)) == (is_ok, {"length": 3, "launches": 0}), report
    assert not cache.keys.any()


def test_an_object_keeps_the_sizes_and_the_strides_that_it_may_have_noted():
    seen = set()

    def noting(key, cache):
        seen.add((cache.keys.shape, cache.keys.stride()))
        return store(key, cache)

    assert verified(noting, (randn(5, 8), Plain()), store).ok
    assert seen == {((16, 8), (8, 1))}


def test_an_object_that_cannot_be_copied_is_refused():
    class Unique(Plain):
        def __deepcopy__(self, memo):
            raise TypeError("there is only one")

    with pytest.raises(ValueError, match=r"must allow copy\.deepcopy"):
        verified(store, (randn(5, 8), Unique()), store)
