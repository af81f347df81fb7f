"""Programs such as engines have. Each is clean, and is caught with any one of its waits left out.

A wait is written as `w(function, *arguments)`, so that a test can leave out the one on some line.
"""

import contextlib
import sys

import pytest
import torch
import triton
import triton.language as tl
from torch.cuda import Event, Stream, current_stream, stream

from opstrata.emulator import emulate


@triton.jit
def attend(cache, page, out, WAITS: tl.constexpr = False):
    if WAITS:
        tl.extra.cuda.gdc_wait()
    at = tl.arange(0, 16)
    tl.store(out + at, tl.load(out + at) + tl.load(cache + page * 16 + at))


def rand(*shape):
    return torch.rand(shape).cuda()


def staged_uploads(w):
    main, loader, total = current_stream(), Stream(), rand(16)
    slots = [(torch.zeros(16, pin_memory=True), rand(16), Event(), Event()) for _ in range(2)]
    for step in range(6):
        staging, on_gpu, uploaded, used = slots[step % 2]
        w(uploaded.synchronize)
        staging.numpy()[:] = step + 1
        w(loader.wait_event, used)
        with stream(loader):
            on_gpu.copy_(staging, non_blocking=True)
            uploaded.record()
        w(main.wait_event, uploaded)
        total += on_gpu
        used.record()


def outputs_read_a_step_late(w):
    main, copier, pending = current_stream(), Stream(), None
    for _ in range(4):
        tokens = torch.rand(4, 8, device="cuda").argmax(1) + 1
        w(copier.wait_stream, main)
        with stream(copier):
            latest = tokens.to("cpu", non_blocking=True), copier.record_event()
        w(tokens.record_stream, copier)
        del tokens
        if pending is not None:
            w(pending[1].synchronize)
            pending[0].tolist()
        pending = latest


def _experts(w, x, weights, side):
    hidden = x.relu()
    w(side.wait_stream, current_stream())
    with stream(side):
        shared = hidden @ weights[0]
    routed = hidden @ weights[1]
    w(current_stream().wait_stream, side)
    return routed + shared


def shared_experts(w):
    x, weights, side = rand(2, 8), rand(2, 8, 8), Stream()
    for _ in range(3):
        x = _experts(w, x, weights, side)


def shared_experts_in_a_graph(w):
    x, weights, side, graph = rand(2, 8), rand(2, 8, 8), Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = _experts(w, x, weights, side)
    for _ in range(2):
        graph.replay()
        x.copy_(y)


def prefetched_weights(w):
    layers, buffers = torch.rand(5, 8, 8).pin_memory(), rand(2, 8, 8)
    x, main, loader = rand(2, 8), current_stream(), Stream()
    free = [Event(), Event()]
    for number, layer in enumerate(layers):
        w(loader.wait_event, free[number % 2])
        with stream(loader):
            buffers[number % 2].copy_(layer, non_blocking=True)
        w(main.wait_stream, loader)
        x = x @ buffers[number % 2]
        free[number % 2].record()


def swapped_pages(w):
    cache, out, swap = rand(4, 16), rand(16), torch.rand(2, 16).pin_memory()
    main, saver, loader = current_stream(), Stream(), Stream()
    cache[1].add_(1)
    w(saver.wait_stream, main)
    with stream(saver):
        swap[0].copy_(cache[1], non_blocking=True)
    attend[(1,)](cache, 1, out)
    w(loader.wait_stream, saver)
    w(loader.wait_stream, main)
    with stream(loader):
        cache[1].copy_(swap[1], non_blocking=True)
    attend[(1,)](cache, 2, out)
    w(main.wait_stream, loader)
    attend[(1,)](cache, 1, out)
    w(saver.synchronize)
    swap[0].sum()


def a_graph_fed_from_a_side_stream(w):
    x, graph, feeder = rand(8), torch.cuda.CUDAGraph(), Stream()
    with torch.cuda.graph(graph):
        y = x * 2
    for _ in range(3):
        w(feeder.wait_stream, current_stream())
        with stream(feeder):
            x.normal_()
        w(current_stream().wait_stream, feeder)
        graph.replay()
    y.tolist()


def training_on_a_side_stream(w):
    weight, side = rand(8).requires_grad_(), Stream()
    for _ in range(2):
        w(side.wait_stream, current_stream())
        with stream(side):
            weight.sin().sum().backward()
        w(current_stream().wait_stream, side)
        with torch.no_grad():
            weight -= weight.grad


def a_chain_of_dependent_launches(w):
    x, y, z = rand(16), rand(16), rand(16)
    x.add_(1)
    attend[(1,)](x, 0, y, bool(w(lambda: True)), launch_pdl=True)
    attend[(1,)](y, 0, z, bool(w(lambda: True)), launch_pdl=True)


def run(program, without=None):
    """The lines of its waits, and whether it was refused or found at fault."""
    lines = set()

    def w(function, *arguments):
        line = sys._getframe(1).f_lineno
        lines.add(line)
        return None if line == without else function(*arguments)

    has_ended = False
    with contextlib.suppress(RuntimeError), emulate("h100") as gpu:
        program(w)
        has_ended = True
    assert without or not gpu.hazards
    return lines, bool(gpu.faults) or not has_ended


@pytest.mark.parametrize(
    ("program", "count"),
    [
        (staged_uploads, 3),
        (outputs_read_a_step_late, 3),
        (shared_experts, 2),
        (shared_experts_in_a_graph, 2),
        (prefetched_weights, 2),
        (swapped_pages, 5),
        (a_graph_fed_from_a_side_stream, 2),
        (training_on_a_side_stream, 2),
        (a_chain_of_dependent_launches, 2),
    ],
)
def test_it_is_clean_and_each_wait_that_is_left_out_is_caught(program, count):
    lines, is_caught = run(program)
    assert (len(lines), is_caught) == (count, False)
    assert [line for line in sorted(lines) if not run(program, without=line)[1]] == []
