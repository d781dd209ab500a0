"""`opkiln bench` for the whole catalogue, with a chart, and the cost of a call on one row."""

import argparse
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from tabulate import tabulate

from opkiln import _bench, ops
from opkiln._bench.cases import cases
from opkiln._timing import race

COLOURS = {"opkiln": "#d95f02", "compiled": "#1b9e77", "eager": "#7570b3"}
LABELS = {"opkiln": "opkiln", "compiled": "torch.compile", "eager": "eager torch"}


def chart(rows: Sequence[_bench.Row], path: Path) -> None:
    figure = Figure(figsize=(14, 8), layout="constrained")
    columns = list(dict.fromkeys((row.shape, row.dtype) for row in rows))
    panels = figure.subplots(2, len(columns), sharex=True, sharey=True, squeeze=False)
    for line, passes in zip(panels, ("forward", "forward+backward"), strict=True):
        for panel, column in zip(line, columns, strict=True):
            shown = [row for row in rows if (row.shape, row.dtype, row.passes) == (*column, passes)]
            for number, (rival, colour) in enumerate(COLOURS.items()):
                places = [place + 0.27 * (number - 1) for place in range(len(shown))]
                speeds = [100 * row.seconds["copy"] / row.seconds[rival] for row in shown]
                panel.barh(places, speeds, 0.27, color=colour, label=LABELS[rival])
            panel.axvline(100, color="black", linewidth=1, label="a copy of the same bytes")
            panel.set_yticks(range(len(shown)), [row.op for row in shown])
            panel.set_title(f"{', '.join(column)}, {passes}", fontsize=10)
    panels[0][0].invert_yaxis()
    figure.supxlabel("speed, in % of a memory copy's")
    figure.legend(*panels[0][0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=80)


def one_row() -> str:
    lines = []
    for op in (ops.rms_norm, ops.swiglu):
        for dtype in (torch.float32, torch.bfloat16):
            [case] = cases(op, 1, 4096, dtype)
            seconds = race({"opkiln": partial(op, *case.args), "eager": partial(case.peer, *case.args)}, rounds=51)
            ours, eager = seconds["opkiln"] * 1e6, seconds["eager"] * 1e6
            lines.append([case.name, str(dtype)[6:], ours, eager, eager / ours])
    return tabulate(lines, ["op at 1x4096", "dtype", "opkiln us", "eager us", "speed-up"], "github", floatfmt=".2f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=_bench.DEFAULT_OPS)
    parser.add_argument("--chart", type=Path, help="the image file to write")
    options = parser.parse_args()

    print(one_row(), end="\n\n", flush=True)
    rows = _bench.measure([getattr(ops, name) for name in options.ops], _bench.SHAPES, _bench.DTYPES, True)
    print(_bench.table(rows))
    for name in ("rms_norm", "swiglu"):
        forward = [row.seconds for row in rows if (row.op, row.passes) == (name, "forward")]
        if forward:
            mean = statistics.geometric_mean(each["compiled"] / each["opkiln"] for each in forward)
            print(f"{name}, forward, over torch.compile: geometric mean {mean:.2f}.")
    if options.chart:
        chart(rows, options.chart)


if __name__ == "__main__":
    main()
