"""Format benchmark results as sentences, Markdown tables and an SVG chart."""

import importlib.metadata
import math
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean


@dataclass
class Result:
    """One workload. `first` and `steady` hold the seconds of a call, by engine."""

    group: str
    case: str
    first: dict
    steady: dict
    flop_count: int | None = None
    peak: float | None = None

    @property
    def speedup(self):
        """The speedup over the fastest peer, or None if there is nothing to compare."""
        peers = [seconds for name, seconds in self.steady.items() if name != "pullback"]
        return min(peers) / self.steady["pullback"] if peers and "pullback" in self.steady else None

    def format_cells(self, engines):
        times = [
            f"{self.steady[name] * 1e6:,.1f} ({self.first[name] * 1e3:,.0f})"
            if name in self.steady
            else "-"
            for name in engines
        ]
        return [*times, f"{self.speedup:.2f}x" if self.speedup else "-"]


def filter_scored(results):
    return [result for result in results if result.speedup and result.group != "clipping"]


def compute_mean_speedup(results):
    speedups = [result.speedup for result in filter_scored(results)]
    return geometric_mean(speedups) if speedups else None


def group_results(results):
    groups = {}
    for result in filter_scored(results):
        groups.setdefault(result.group, []).append(result)
    return groups


def generate_findings(results):
    if scored_results := filter_scored(results):
        worst = min(scored_results, key=lambda result: result.speedup)
        yield (
            f"Geometric mean of {len(scored_results)}: "
            f"{compute_mean_speedup(scored_results):.2f}x the "
            "fastest peer. "
            f"The worst is {worst.case}, at {worst.speedup:.2f}x."
        )
        means = [
            f"{name} {compute_mean_speedup(group):.2f}x"
            for name, group in group_results(results).items()
        ]
        yield f"By group: {', '.join(means)}."
    if first_call_ratios := [
        r.first["jax"] / r.first["pullback"] for r in scored_results if r.first.get("jax")
    ]:
        yield (
            f"A first call, which compiles, is {geometric_mean(first_call_ratios):.2f}x as fast as "
            "JAX's."
        )
    for result in results:
        if result.peak:
            rate = result.flop_count / result.steady["pullback"]
            qualifier = ", counted as a direct convolution" * ("conv" in result.case)
            yield (
                f"{result.case} runs at {rate / 1e9:.1f} GFLOP/s{qualifier}: "
                f"{rate / result.peak:.0%} of the all-core multiply-add peak of "
                f"{result.peak / 1e9:.1f}."
            )
    if costs := [
        f"{case} {cost['pullback']:.2f}" for case, cost in compute_clipping_costs(results).items()
    ]:
        yield f"Clipped gradients, in ordinary gradients: {', '.join(costs)}."


def compute_clipping_costs(results):
    """Return the time of each clipped-gradient variant per engine, relative to a plain gradient."""
    times = {r.case: r.steady for r in results if r.group == "clipping" and "pullback" in r.steady}
    plain = times.pop("plain_grad_mlp", None)
    return {
        case: {name: steady[name] / plain[name] for name in plain if name in steady}
        for case, steady in times.items()
        if plain
    }


def describe_machine(engines):
    """Describe the CPU and the package versions in one sentence."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    packages = dict.fromkeys(name.split(".")[0] for name in engines)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    cpu = model[1] if model else platform.machine()
    return f"{cpu}, {cores} logical cores; Python {platform.python_version()}, {versions}."


def format_table(header, rows):
    """Format a Markdown table with a left-aligned first column and right-aligned others."""
    separator = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, separator, *rows])


def format_markdown(results, engines, draw):
    rows = []
    for group in dict.fromkeys(r.group for r in results if r.group != "clipping"):
        members = [result for result in results if result.group == group]
        mean = compute_mean_speedup(members)
        rows.append([f"**{group}**", *[""] * len(engines), f"**{mean:.2f}x**" if mean else ""])
        rows += [[f"`{result.case}`", *result.format_cells(engines)] for result in members]
    parts = [
        f"Draw {draw}, on {describe_machine(engines)}",
        "\n".join(f"- {finding}" for finding in generate_findings(results)),
        "Each cell is µs a call, with the first call's ms in brackets.",
        format_table(["Workload", *engines, "Against the fastest peer"], rows),
    ]
    if costs := compute_clipping_costs(results):
        names = list(next(iter(costs.values())))
        rows = [
            [f"`{case}`", *[f"{cost[name]:.2f}" if name in cost else "-" for name in names]]
            for case, cost in costs.items()
        ]
        parts.append(format_table(["Clipped gradients, in ordinary gradients", *names], rows))
    return "\n\n".join(parts) + "\n"


def render_chart(results):
    """Render each workload's speedup as an SVG bar chart with a logarithmic scale."""
    speedups = [result.speedup for result in filter_scored(results)]
    low = math.floor(math.log2(min([*speedups, 1])))
    high = math.ceil(math.log2(max([*speedups, 2])))
    left, right, y, elements = 250, 720, 46, []

    def x(speedup):
        return round(left + (right - left) * (math.log2(speedup) - low) / (high - low), 1)

    def make_text(content, x, y, anchor="start", weight="normal"):
        return (
            f'<text x="{x}" y="{y}" text-anchor="{anchor}" font-weight="{weight}">{content}</text>'
        )

    for group, members in group_results(results).items():
        y += 8
        elements.append(
            make_text(f"{group} {compute_mean_speedup(members):.1f}x", 10, y + 12, weight="bold")
        )
        for result in members:
            start, end = sorted([x(1), x(result.speedup)])
            color = "#0072b2" if result.speedup >= 1 else "#d55e00"
            elements += [
                make_text(result.case, left - 8, y + 12, "end"),
                f'<rect x="{start}" y="{y + 2}" width="{end - start:.1f}" height="12" '
                f'fill="{color}"/>',
                make_text(f"{result.speedup:.2f}x", end + 5, y + 12),
            ]
            y += 17
    grid = []
    for power in range(low, high + 1):
        grid_x, color = x(2**power), "#ddd" if power else "#333"
        grid.append(f'<line x1="{grid_x}" x2="{grid_x}" y1="48" y2="{y + 4}" stroke="{color}"/>')
        grid.append(make_text(f"{2**power:g}x", grid_x, 42, "middle"))
    title = "pullback's speed against the fastest peer"
    title += f": {compute_mean_speedup(results):.2f}x in geometric mean" if speedups else ""
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 790 {y + 14}" width="790" '
        'font-family="sans-serif" font-size="12" role="img">',
        f"<title>{title}</title>",
        '<rect width="100%" height="100%" fill="white"/>',
        make_text(title, 10, 18, weight="bold"), *grid, *elements, "</svg>\n",
    ])  # fmt: skip
