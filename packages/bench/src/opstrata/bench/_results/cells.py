"""The words and numbers that every form of the results shares."""

from opstrata.bench._results.records import COMPILED, EAGER, CaseResult, Measurements, Row
from opstrata.harness.text import plain, short_name


def duration(microseconds: float) -> str:
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= size:
            return f"{figure(microseconds / size)} {unit}"
    return f"{figure(microseconds)} us"


def figure(value: float) -> str:
    """With fewer decimals as it grows, as in 1.23, 12.3 and 123."""
    if value >= 99.95:
        return f"{value:.0f}"
    if value >= 9.995:
        return f"{value:.1f}"
    return f"{value:.2f}"


def machine(results: Measurements) -> str:
    hardware, versions = results.hardware, results.versions
    parts = [str(hardware.get("name"))]
    if hardware.get("kind") == "cpu":
        parts.append(f"{hardware.get('threads')} threads")
    parts += [f"{name} {versions[name]}" for name in ("torch", "triton") if versions.get(name)]
    return plain(", ".join(parts))


def legend(results: Measurements) -> str:
    ceiling = "a clone() of as many bytes"
    if results.hardware.get("kind") in ("cuda", "hip"):
        ceiling = "this device's large copy"
        if results.cases[0].copy_gbps is not None:
            ceiling += f", {figure(results.cases[0].copy_gbps)} GB/s"
    return (
        "* is the kernel that a call selects. Times are medians, +- half the interquartile range. "
        f"'of copy' is the bandwidth's share of {ceiling}. The last two columns are speed-ups."
        + (" An estimate is computed, and not measured." if has_estimates(results) else "")
    )


def title(case: CaseResult) -> str:
    calls = f" ({case.count} calls)" if case.count > 1 else ""
    return plain(f"{short_name(case.op)} {case.dtype} {case.label}{calls}")


def columns(results: Measurements) -> list[str]:
    host = ["host"] if _has_host_times(results) else []
    estimate = ["estimate"] if has_estimates(results) else []
    return ["kernel", *estimate, "time", "+-", *host, "GB/s", "of copy", "vs eager", "vs compile"]


def cells(results: Measurements, case: CaseResult, row: Row) -> list[str]:
    """Under `columns`. A row with no time ends with its status."""
    name, timing = plain(row.name), row.timing
    if row.selected:
        name += " *"
    first = [name]
    if has_estimates(results):
        estimate = case.estimated_us(row)
        first.append("-" if estimate is None else duration(estimate))
    if timing is None:
        return [*first, "WRONG" if row.status == "wrong" else "-"]
    if case.was_busy:
        return [*first, "busy"]
    host = [duration(timing.host_us or 0)] if _has_host_times(results) else []
    share = case.share_of_copy(row)
    speedups = [case.speedup(row, baseline) for baseline in (EAGER, COMPILED)]
    return [
        *first,
        duration(timing.median_us),
        f"{timing.spread:.0%}",
        *host,
        figure(case.gbps(row) or 0),
        "-" if share is None else f"{share:.0%}",
        *("-" if each is None else f"{figure(each)}x" for each in speedups),
    ]


def _has_host_times(results: Measurements) -> bool:
    return results.hardware.get("kind") in ("cuda", "hip")


def has_estimates(results: Measurements) -> bool:
    return any(case.estimates for case in results.cases)
