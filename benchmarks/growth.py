"""How the costs grow with the vocabulary, the number of regions and the size of the table.

python -m benchmarks.growth
"""

import argparse
import copy
import functools
import statistics
import tempfile

import mlx.nn
import torch
from tabulate import tabulate
from torch import nn

import slicenn.mlx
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


def layer_by_layer(snn, nn, count):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(count)))
    for path in [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]:
        snn.split(model, path, {"part": at[:, :2]})


def region_by_region(snn, nn, count):
    layer = nn.Linear(512, 4000)
    for i in range(count):
        snn.split(layer, "", {f"r{i}": at[2 * i : 2 * i + 2]})


def repeated_growth(snn, nn, count):
    layer = nn.Linear(512, 4000)
    for i in range(count):
        snn.grow(layer, "", 2, name=f"r{i}")


def reports_and_files(snn, nn, count):
    layer = nn.Linear(512, 4000)
    fresh = copy.deepcopy(layer)
    snn.split(layer, "", {f"r{i}": at[i] for i in range(count)})
    snn.summary(layer)
    with tempfile.TemporaryDirectory() as folder:
        snn.save_regions(layer, f"{folder}/regions.safetensors")
        snn.load_regions(fresh, f"{folder}/regions.safetensors")


def splits_in_mid_run(device):
    model = nn.Sequential(*(nn.Linear(64, 64, device=device) for _ in range(10)))
    optimizer = torch.optim.Adam(model.parameters())
    for number in range(10):
        snn.split(model, str(number), {"part": at[:2]}, optimizer=optimizer)


def beside_a_large_heap(device):
    def median():
        work = functools.partial(splits_in_mid_run, device)
        return statistics.median(measure.seconds(work, device) for _ in range(21))

    alone, _objects = median(), [[] for _ in range(5_000_000)]
    return f"{median() / alone:.2f} times"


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
    for name, work, size in [
        ("One split for each layer, from 30 to 300", layer_by_layer, 30),
        ("One split for each region, from 30 to 300", region_by_region, 30),
        ("One grow for each region, from 30 to 300", repeated_growth, 30),
        ("Split, summary, save and load, from 200 to 2,000 regions", reports_and_files, 200),
    ]:
        for backend, modules in (("torch", (snn, nn)), ("MLX", (slicenn.mlx, mlx.nn))):
            sizes = (functools.partial(work, *modules, count) for count in (size, 10 * size))
            rows.append([f"{name}, in {backend}", compare(*sizes, rounds=3)])
    rows.append(
        ["Ten splits with optimizer=, beside 5 million objects", beside_a_large_heap(device)]
    )
    print(tabulate(rows, ["Work", "Cost"], "github"))


if __name__ == "__main__":
    main()
