"""Results as one page that needs no network and runs no script."""

import base64
import io
import math
import re
import warnings
from collections import defaultdict
from html import escape
from importlib.util import find_spec
from typing import Any

from opstrata.bench._results import cells
from opstrata.bench._results.records import COMPILED, EAGER, CaseResult, Measurements
from opstrata.bench._results.roofline import roofline
from opstrata.harness.errors import UsageError
from opstrata.harness.text import plain, short_name

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1f24; background: #fff;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin: 2.5rem 0 .5rem; font-size: 1.15rem } p { color: #57606a } img { width: 100% }
.scroll { overflow-x: auto } summary { cursor: pointer; color: #0b5cad }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; text-align: right; white-space: nowrap }
th:first-child, td:first-child, .note { text-align: left } .note { white-space: normal }
tbody th { background: #f1f3f5; white-space: normal } .skipped { color: #6e7781 }
.wrong { color: #b42318; font-weight: 600 }
"""
_KERNEL_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#882255")
_BASELINE_COLOURS = {EAGER: "#8c959f", COMPILED: "#e69f00"}


def require_plots() -> None:
    if find_spec("matplotlib") is None:
        raise UsageError("--html draws with matplotlib; install it, or opstrata's [plots] extra")


def as_html(results: Measurements) -> str:
    series: dict[str, list[CaseResult]] = defaultdict(list)
    for case in results.cases:
        series[_heading(case)].append(case)
    rows = [row for case in results.cases for row in case.rows]
    estimated = {name for case in results.cases for name in case.estimates}
    drawn = (row.name for row in rows if row.timing or row.name in estimated)
    others = dict.fromkeys(name for name in drawn if name not in _BASELINE_COLOURS)
    colours = {name: _KERNEL_COLOURS[i % len(_KERNEL_COLOURS)] for i, name in enumerate(others)}
    colours |= _BASELINE_COLOURS
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>opstrata bench</title>',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<style>{_STYLE}</style><h1>opstrata bench</h1>",
        *(
            f"<p>{escape(plain(text))}</p>"
            for text in (cells.machine(results), cells.legend(results), *results.notes)
        ),
    ]
    if wrong := sum(row.status == "wrong" for row in rows):
        parts.append(f'<p class="wrong">Wrong results: {wrong}. They are marked below.</p>')
    for heading, cases in series.items():
        cases.sort(key=lambda case: case.tokens)
        is_open = " open" if any(r.status == "wrong" for case in cases for r in case.rows) else ""
        parts.append(f"<h2>{escape(heading)}</h2>")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # The table below has the name in full.
            parts.append(_image("Time and bandwidth by tokens", _chart(cases, colours)))
            if (picture := roofline(cases, colours)) is not None:
                parts.append(_image("Roofline", picture))
        table = _table(results, cases)
        parts.append(f"<details{is_open}><summary>Figures</summary>{table}</details>")
    return "\n".join([*parts, "</html>\n"])


def _image(title: str, svg: bytes) -> str:
    return f'<img alt="{title}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'


def _heading(case: CaseResult) -> str:
    """Alike for the cases that differ only in their token count."""
    rest = " ".join(f"{key}={value}" for key, value in case.shape.items() if key != "tokens")
    if not case.shape:
        # A workload's call. The first tensor's leading sizes are the tokens; strides follow them.
        rest = re.sub(r"/[\d,]+", " (strided)", case.label)
        first = re.search(r"\[([\d,]+)\]", rest)
        sizes = first[1].split(",") if first else []
        for count in range(1, len(sizes) + 1):
            if math.prod(map(int, sizes[:count])) == case.tokens and sizes[count:][:1] != ["1"]:
                rest = re.sub(rf"\[{','.join(sizes[:count])}\b", "[T", rest)
                break
    return plain(f"{short_name(case.op)}, {case.dtype}, {rest}".rstrip(", "))


def _table(results: Measurements, cases: list[CaseResult]) -> str:
    columns = cells.columns(results)
    html = ['<div class="scroll"><table><thead><tr>']
    html += [*(f"<th>{escape(name)}</th>" for name in columns), "<th></th></tr></thead><tbody>"]
    for case in cases:
        html.append(f'<tr><th colspan="{len(columns) + 1}">{escape(cells.title(case))}</th></tr>')
        for row in case.rows:
            own = cells.cells(results, case, row)
            html += [f'<tr class="{row.status}">', *(f"<td>{escape(cell)}</td>" for cell in own)]
            span, note = len(columns) + 1 - len(own), escape(plain(row.note))
            html.append(f'<td class="note" colspan="{span}">{note}</td></tr>')
    return "".join([*html, "</tbody></table></div>"])


def _chart(cases: list[CaseResult], colours: dict[str, str]) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

    points: dict[tuple[str, str], list[tuple[int, float, float]]] = defaultdict(list)
    for case in cases:
        for row in case.rows:
            if row.timing is not None and not case.was_busy:
                point = (max(case.tokens, 1), row.timing.median_us, case.gbps(row) or 0)
                points[row.name, row.role].append(point)
    for case in cases:
        if case.copy_gbps and case.bytes and not case.was_busy:
            point = (max(case.tokens, 1), case.bytes / case.copy_gbps / 1e3, case.copy_gbps)
            points["copy (ceiling)", "ceiling"].append(point)

    figure = Figure(figsize=(10, 3.7), layout="constrained")
    time, bandwidth = figure.subplots(1, 2)
    styles: dict[str, dict[str, Any]] = {
        "kernel": {"marker": "o", "linewidth": 2.2, "zorder": 3},
        "ceiling": {"marker": "_", "linestyle": ":", "markersize": 12},
    }
    lines = []
    for (name, role), own in points.items():
        tokens, times, rates = zip(*own, strict=True)
        style = styles.get(role, {"marker": "s", "markersize": 4, "linestyle": "--"})
        lines += time.plot(tokens, times, color=colours.get(name, "black"), **style)
        bandwidth.plot(tokens, rates, color=colours.get(name, "black"), **style)
    counts = sorted({max(case.tokens, 1) for case in cases})
    for axes, label in ((time, "time (lower is better)"), (bandwidth, "GB/s (higher is better)")):
        axes.set(xscale="log", xlabel="tokens", ylabel=label)
        ticks = [n for i, n in enumerate(counts) if not i or n >= 1.5 * counts[i - 1]]
        axes.set_xticks(ticks, map(str, ticks))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(color="#e6e8eb")
        axes.spines[["top", "right"]].set_visible(False)
    time.set_yscale("log")
    low, high = time.get_ylim()
    formatter = FuncFormatter(lambda value, _: cells.duration(value).replace("us", "µs"))
    time.yaxis.set_major_formatter(formatter)
    time.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 500 * low else (1,)))
    time.yaxis.set_minor_locator(NullLocator())
    bandwidth.set_ylim(bottom=0)
    if lines:
        legend = figure.legend(lines, ["."] * len(lines), loc="outside upper center", ncols=6)
        legend.set_frame_on(False)
        # Set afterwards, because matplotlib hides a label that starts with _ and typesets $...$.
        for text, (name, _) in zip(legend.get_texts(), points, strict=True):
            text.set(text=plain(name)[:40], parse_math=False)
    stream = io.BytesIO()
    figure.savefig(stream, format="svg", metadata={"Date": None})
    return stream.getvalue()
