"""A roofline picture: how near each contender is to what memory or the tensor cores allow."""

import io
from typing import TYPE_CHECKING

from opstrata.bench._results.records import CaseResult
from opstrata.harness.text import plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def roofline(cases: list[CaseResult], colours: dict[str, str]) -> bytes | None:
    """As SVG. None if no case has both an estimate and a count of its arithmetic."""
    from matplotlib.figure import Figure

    cases = [case for case in cases if case.estimates and case.operations]
    if not cases:
        return None
    figure = Figure(figsize=(10, 3.7), layout="constrained")
    axes = figure.subplots()
    intensities = _plot_contenders(axes, cases, colours)

    rates = next(iter(cases[0].estimates.values()))
    ridge = rates.flops_per_us / rates.bytes_per_us
    corners = [min([*intensities, ridge]) / 2, ridge, 2 * max([*intensities, ridge])]
    roof = [min(each * rates.bytes_per_us, rates.flops_per_us) / 1e6 for each in corners]
    axes.plot(corners, roof, color="black", linestyle=":", label="what the GPU sustains")
    axes.set(xscale="log", yscale="log", ylabel="TFLOP/s")
    axes.set_xlabel("the job's operations for each byte that memory is estimated to move")
    axes.grid(color="#e6e8eb")
    axes.spines[["top", "right"]].set_visible(False)
    for text in figure.legend(loc="outside right upper", frameon=False).get_texts():
        text.set_parse_math(False)
    stream = io.BytesIO()
    figure.savefig(stream, format="svg", metadata={"Date": None})
    return stream.getvalue()


def _plot_contenders(axes: "Axes", cases: list[CaseResult], colours: dict[str, str]) -> list[float]:
    """A hollow point for each estimate and a full one for each time. Gives their intensities."""
    points: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for case in cases:
        for row in case.rows:
            if (estimate := case.estimated_us(row)) is None:
                continue
            times = {"estimated": estimate}
            if row.timing is not None and not case.was_busy:
                times["measured"] = row.timing.median_us
            intensity = case.operations / max(case.estimates[row.name].bytes, 1)
            for kind, us in times.items():
                rate = case.operations / us / 1e6
                points.setdefault((row.name, kind), []).append((intensity, rate))
    for (name, kind), own in points.items():
        colour = colours.get(name, "black")
        face = colour if kind == "measured" else "none"
        label = f"{kind}: {plain(name)[:40]}"
        axes.plot(*zip(*own, strict=True), "o", color=colour, markerfacecolor=face, label=label)
    return [intensity for own in points.values() for intensity, _ in own]
