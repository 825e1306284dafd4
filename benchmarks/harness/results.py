"""Each benchmark's results as a JSON file, and its plots."""

import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

import matplotlib.figure

from benchmarks.harness.common import Figure


def write(folder: Path, name: str, machine: str, results: list[Figure | str]) -> None:
    figures = [result for result in results if isinstance(result, Figure)]
    content = {
        "machine": machine,
        "figures": [{**asdict(figure), "met": figure.met} for figure in figures],
        "notes": [result for result in results if isinstance(result, str)],
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(content, indent=1))
    plots = defaultdict(list)
    for figure in (figure for figure in figures if figure.plot):
        plots[figure.plot].append(figure)
    if plots:
        page = matplotlib.figure.Figure(figsize=(9, 3.2 * len(plots)), layout="constrained")
        page.suptitle(f"{name}: {machine}", fontsize="medium")
        for (axes,), (label, group) in zip(
            page.subplots(len(plots), squeeze=False), plots.items(), strict=True
        ):
            _draw(axes, label + " (paced)" * any(figure.paced for figure in group), group)
        page.savefig(folder / f"{name}.png", dpi=100)


def _draw(axes, label: str, group: list[Figure]) -> None:
    def errors(figures: list[Figure]) -> list[list[float]]:
        ends = [(f.value, *(f.interval or (f.value, f.value))) for f in figures]
        return [[max(0, v - low) for v, low, _ in ends], [max(0, high - v) for v, _, high in ends]]

    targets = {t for f in group for t in (f.at_most, f.at_least) if t is not None}
    if all(figure.x for figure in group):
        for name in dict.fromkeys(figure.name for figure in group):
            line = [figure for figure in group if figure.name == name]
            xs, ys = [f.x[1] for f in line], [f.value for f in line]
            axes.errorbar(xs, ys, errors(line), label=name, marker="o", capsize=3)
        axes.set(xlabel=group[0].x[0], ylabel=label)
        axes.set_xscale("log", base=2)
        axes.legend(fontsize="small")
        mark = axes.axhline
    else:
        axes.barh([f.name for f in group], [f.value for f in group], xerr=errors(group), capsize=3)
        axes.invert_yaxis()
        axes.set(xlabel=label)
        mark = axes.axvline
    for target in targets:
        mark(target, color="black", linestyle=":")
