"""What identifying a model costs: at the first verb, at a save, and at a load.

python -m benchmarks.saving

The model is a stack of square linear layers that gains one row, so nearly all of the time goes to
reading weights that did not change. Times are scaled to a billion parameters.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import mlx.core as mx
import mlx.nn
import torch
from tabulate import tabulate

import slicenn.mlx
import slicenn.torch


def torch_stack(layers, width, dtype, device):
    torch.manual_seed(0)
    options = {"dtype": getattr(torch, dtype), "device": device}
    return torch.nn.Sequential(*(torch.nn.Linear(width, width, **options) for _ in range(layers)))


def mlx_stack(layers, width, dtype, device):
    mx.random.seed(0)
    model = mlx.nn.Sequential(*(mlx.nn.Linear(width, width) for _ in range(layers)))
    model.set_dtype(getattr(mx, dtype))
    mx.eval(model.parameters())
    return model


def timed(call):
    """Wall and CPU seconds. Each of these calls waits for its device."""
    wall, cpu = time.perf_counter(), time.process_time()
    call()
    return time.perf_counter() - wall, time.process_time() - cpu


def one_round(snn, build, path, file):
    model = build()
    times = {"first verb": timed(lambda: snn.grow(model, path, 1))}
    times["save"] = timed(lambda: snn.save_regions(model, file))
    model = build()
    times["first load"] = timed(lambda: snn.load_regions(model, file))
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu", help="for torch")
    args = parser.parse_args()
    billions = args.layers * args.width * (args.width + 1) / 1e9
    ends = {"torch": (slicenn.torch, torch_stack, "0"), "MLX": (slicenn.mlx, mlx_stack, "layers.0")}
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "regions.safetensors")
        for name, (snn, stack, path) in ends.items():
            for dtype in ("float32", "bfloat16"):

                def build(stack=stack, dtype=dtype):
                    return stack(args.layers, args.width, dtype, args.device)

                rounds = [one_round(snn, build, path, file) for _ in range(args.rounds)]
                row = {"back end": name, "dtype": dtype}
                for call in rounds[0]:
                    times = zip(*(each[call] for each in rounds), strict=True)
                    wall, cpu = (statistics.median(own) / billions for own in times)
                    row[call] = f"{wall:.2f} ({cpu:.2f})"
                rows.append(row)
    print(f"Seconds for each billion parameters (CPU seconds), measured on {billions:.2f} billion:")
    print(tabulate(rows, "keys", tablefmt="github"))


if __name__ == "__main__":
    main()
