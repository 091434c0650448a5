"""Step time and peak memory of slicenn and its peers, as multiples of a floor.

python -m benchmarks.speed 'tied*' 'linear*' --device cuda
"""

import argparse
import fnmatch
import statistics

import torch
from matplotlib.figure import Figure
from tabulate import tabulate
from tqdm import tqdm

from benchmarks import billion, measure, shares, stack, workloads

WORKLOADS = shares.WORKLOADS | workloads.WORKLOADS | stack.WORKLOADS
ON_REQUEST = billion.WORKLOADS  # too large for a CPU


def run(name, device, rounds, skipped=(), memory=True):
    """The floor's seconds, and each method's time over the floor's and its peak bytes."""
    torch.manual_seed(0)
    methods = (WORKLOADS | ON_REQUEST)[name](device)
    methods = {method: build for method, build in methods.items() if method not in skipped}
    times = measure.compare(methods, device, rounds)
    ratios = {method: measure.ratio(times[method], times["floor"]) for method in methods}
    peaks = {m: measure.peak_bytes(build, device) for m, build in methods.items()} if memory else {}
    return statistics.median(times["floor"]), ratios, peaks


def peers(values):
    return {method: value for method, value in values.items() if method not in ("floor", "slicenn")}


def print_tables(results):
    time_rows, memory_rows = [], []
    for name, (floor, ratios, peaks) in results.items():
        others = ", ".join(f"{method} {ratio:.2f}" for method, ratio in peers(ratios).items())
        time_rows.append([name, f"{floor * 1e3:.2f}", f"{ratios['slicenn']:.2f}", others])
        if not peaks:
            continue
        sizes = {method: f"{peak / 2**20:.0f}" for method, peak in peaks.items()}
        others = ", ".join(f"{method} {size}" for method, size in peers(sizes).items())
        memory_rows.append([name, sizes["floor"], sizes["slicenn"], others])
    for rows, headers in (
        (time_rows, ["Step time", "Floor (ms)", "slicenn", "Peers"]),
        (memory_rows, ["Peak memory (MiB)", "Floor", "slicenn", "Peers"]),
    ):
        print(tabulate(rows, headers, "github", disable_numparse=True), end="\n\n")


def save_chart(results, file):
    compared = {name: ratios for name, (_, ratios, _) in results.items() if peers(ratios)}
    figure = Figure(figsize=(7.5, 1 + 0.42 * len(compared)), layout="constrained")
    axes, edge = figure.subplots(), 2.2
    for row, ratios in enumerate(compared.values()):
        peer = min(peers(ratios), key=ratios.get)
        for offset, method, colour in ((-0.2, "slicenn", "#d95f02"), (0.2, peer, "#8da0b6")):
            bar = axes.barh(row + offset, min(ratios[method], edge), 0.38, color=colour)
            cut = " (cut off)" * (ratios[method] > edge)
            axes.bar_label(bar, [f"{method} {ratios[method]:.2f}{cut}"], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(compared)), compared)
    axes.set(xlim=(0, edge + 1.1), ylim=(len(compared) - 0.4, -0.6))
    axes.set_xlabel("Step time over the floor, beside the fastest peer")
    figure.savefig(file, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*WORKLOADS, *ON_REQUEST]
    parser.add_argument("work", nargs="*", default=WORKLOADS, help=f"globs for: {'; '.join(known)}")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=11, help="the most for each of three builds")
    parser.add_argument("--skip", nargs="+", default=[], help="peers to leave out, such as SHiRA")
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--chart", help="also draw the times into this image file")
    args = parser.parse_args()
    names = [name for name in known if any(fnmatch.fnmatch(name, glob) for glob in args.work)]
    if not names:
        parser.error(f"no workload matches {args.work}")
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads\n")
    options = (args.device, args.rounds, args.skip, args.memory)
    results = {name: run(name, *options) for name in tqdm(names, leave=False)}
    print_tables(results)
    if args.chart:
        save_chart(results, args.chart)


if __name__ == "__main__":
    main()
