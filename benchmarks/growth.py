"""How the costs grow with the vocabulary, the number of regions and the size of the table.

python -m benchmarks.growth
"""

import argparse
import functools

import torch
from tabulate import tabulate
from torch import nn

import slicenn.torch as snn
from benchmarks import measure, workloads
from slicenn import at


def tenfold(small, large, device, rounds):
    times = measure.interleave({"small": small, "large": large}, device, rounds)
    return f"{measure.ratio(times['large'], times['small']):.2f} times"


def with_regions(count, device):
    layer = nn.Linear(512, 4000, device=device)
    snn.split(layer, "", {f"r{i}": at[2 * i : 2 * i + 2] for i in range(count)})
    snn.freeze(layer, "rest")
    return layer


def step_with_regions(count, device):
    layer, x = with_regions(count, device), torch.randn(64, 512, device=device)
    return workloads.training(layer, lambda: layer(x).sum().backward())


def large_split(region, device):
    """The seconds that it takes, and its peak memory in tables."""
    shape = (256_000, 2_304)

    def build():
        values = torch.ones(shape, dtype=torch.bfloat16, device=device)
        return functools.partial(
            snn.split, nn.Embedding.from_pretrained(values), "", {"new": region}
        )

    tables = measure.peak_bytes(lambda: lambda: build()(), device) / (2 * shape[0] * shape[1])
    return f"{measure.seconds(build(), device):.1f} s; peak memory {tables:.2f} tables"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    device, compare = (
        args.device,
        functools.partial(tenfold, device=args.device, rounds=args.rounds),
    )
    torch.manual_seed(0)
    lookups = (workloads.lookup(device, vocabulary=size)["slicenn"]() for size in (49_408, 494_080))
    splits = (functools.partial(with_regions, count, device) for count in (100, 1000))
    steps = (step_with_regions(count, device) for count in (100, 1000))
    rows = [
        ["Lookup step, at ten times the vocabulary", compare(*lookups)],
        ["Split, from 100 to 1,000 regions", compare(*splits)],
        ["Step, from 100 to 1,000 regions", compare(*steps)],
        ["Splitting 256,000 x 2,304 in bf16, last 16 rows", large_split(at[-16:], device)],
        ["The same, 16 scattered rows", large_split(at[torch.randperm(256_000)[:16]], device)],
    ]
    print(tabulate(rows, ["Work", "Cost"], "github"))


if __name__ == "__main__":
    main()
