"""One AdamW step in MLX when a small part of a weight trains, beside the usual ways to do it.

python -m benchmarks.mlx_speed

The floor of a linear layer is that layer frozen, with the gradient of its input. The floor of a
lookup is a table of just the rows that train. On Linux, preload OpenBLAS: see docs/mlx.md.
"""

import argparse
import fnmatch
import functools
import gc
import statistics

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import torch
from mlx_lm.models import llama
from mlx_lm.tuner.utils import linear_to_lora_layers
from tabulate import tabulate

import slicenn.mlx as snn
from benchmarks import measure


class Concatenated(nn.Module):
    """Keeps the two parts apart, and joins them for every use."""

    def __init__(self, weight, count, axis):
        super().__init__()
        self.axis = axis
        self.kept, self.part = map(mx.contiguous, mx.split(weight, [-count], axis))
        self.freeze(keys="kept")

    @property
    def weight(self):
        return mx.concatenate([self.kept, self.part], self.axis)


def training(model, output, x, edit=lambda grads: grads):
    """A step that returns its loss. A layer also passes a gradient back to an input of floats."""
    optimizer = optim.AdamW(1e-3, weight_decay=0.0)  # with decay, masking would not freeze
    wrt = (0, 1) if mx.issubdtype(x.dtype, mx.floating) else (0,)

    def loss(parameters, x):
        return output(model.update(parameters), x).square().mean()

    def step():
        value, grads = mx.value_and_grad(loss, wrt)(model.trainable_parameters(), x)
        optimizer.update(model, edit(grads[0] if len(wrt) > 1 else grads))
        mx.eval(value, grads[1:] if len(wrt) > 1 else (), model.state, optimizer.state)
        return value

    return step


def methods(stock, count, axis, x, by_weight):
    """Three ways to train the last `count` entries along `axis` of the layer that `stock` makes."""

    def sliced():
        layer = stock()
        snn.split(layer, "", {"part": (*[slice(None)] * axis, slice(-count, None))})
        snn.train_only(layer, "part")
        return training(layer, call, x)

    def concatenated():
        return training(Concatenated(stock().weight, count, axis), by_weight, x)

    def masked():
        layer = stock()
        size = layer.weight.shape[axis]
        mask = mx.expand_dims(mx.arange(size) >= size - count, 1 - axis)
        return training(layer, call, x, lambda grads: {"weight": grads["weight"] * mask})

    return {"slicenn": sliced, "concatenate": concatenated, "masked gradient": masked}


def call(layer, x):
    return layer(x)


def seeded(make):
    mx.random.seed(0)
    return make()


def linear(axis, size, inputs):
    stock = functools.partial(seeded, lambda: nn.Linear(size, size, bias=False))
    x = mx.random.normal((inputs, size), key=mx.random.key(1))
    others = methods(stock, size // 32, axis, x, lambda layer, x: x @ layer.weight.T)
    return {"floor": lambda: training(stock().freeze(), call, x), **others}


def lookup(rows, width, count=16, inputs=512):
    stock = functools.partial(seeded, lambda: nn.Embedding(rows, width))
    ids = mx.random.randint(0, rows, (inputs,), key=mx.random.key(1))
    ids[:count] = mx.arange(rows - count, rows)
    others = methods(stock, count, 0, ids, lambda layer, ids: layer.weight[ids])
    return {"floor": lambda: training(nn.Embedding(count, width), call, ids % count), **others}


def share(args, tokens, quantized=False):
    """2.3% of the inputs of every linear layer, beside mlx-lm's LoRA of rank 8."""
    ids = mx.random.randint(0, args.vocab_size, (1, tokens), key=mx.random.key(1))

    def stock():
        model = seeded(lambda: llama.Model(args))
        if quantized:
            nn.quantize(model, group_size=32)
        return model.freeze()

    def floor():
        model = stock()
        embedded = model.model.embed_tokens(ids)
        return training(model, lambda model, x: model(ids, input_embeddings=x), embedded)

    def chosen():
        model = stock()
        snn.choose(model, share=0.023)
        return training(model, call, ids)

    def with_lora():
        model = stock()
        linear_to_lora_layers(model, args.num_hidden_layers, {"rank": 8, "scale": 1, "dropout": 0})
        return training(model, call, ids)

    return {"floor": floor, "slicenn": chosen, "LoRA": with_lora}


def workloads(quick):
    size, inputs, rows, width = (64, 8, 100, 8) if quick else (2048, 256, 49_408, 768)
    layer = f"{size} x {size} linear, {inputs} inputs, 1/32 of the"
    layers, hidden, inner, tokens = (1, 192, 64, 8) if quick else (6, 576, 1536, 512)
    heads = {"num_attention_heads": hidden // 64, "num_key_value_heads": 3}
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": 512, **heads}
    args = llama.ModelArgs("llama", num_hidden_layers=layers, rms_norm_eps=1e-5, **sizes)
    return {
        f"{layers} layers, step on {tokens}": share(args, tokens),
        f"{layers} layers, step on {tokens // 8}": share(args, tokens // 8),
        f"{layers} layers in 4 bits, step on {tokens // 8}": share(args, tokens // 8, True),
        f"{layer} rows": linear(0, size, inputs),
        f"{layer} columns": linear(1, size, inputs),
        f"{rows:,} x {width} lookup, 512 ids, 16 rows": lookup(rows, width),
    }


def peak_bytes(build):
    """The most array memory in use during a step: weights, optimizer state and activations."""
    gc.collect()
    mx.synchronize()
    others = mx.get_active_memory()
    step = build()
    step()
    gc.collect()
    mx.synchronize()
    mx.reset_peak_memory()
    step()
    return mx.get_peak_memory() - others


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="?", default="*", help="a glob of the workloads to run")
    parser.add_argument("--rounds", type=int, default=11, help="for each of three builds")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    args = parser.parse_args()
    rows = []
    for work, builds in workloads(args.quick).items():
        if not fnmatch.fnmatch(work, args.work):
            continue
        peaks = {name: peak_bytes(build) for name, build in builds.items()}
        # Each step waits for its own results, so there is no device for the timer to wait for.
        times = measure.compare(builds, torch.device("cpu"), 1 if args.quick else args.rounds)
        for name in builds:
            median, ratio = (
                statistics.median(times[name]),
                measure.ratio(times[name], times["floor"]),
            )
            rows.append(
                [work if name == "floor" else "", name, 1e3 * median, ratio, peaks[name] / 1e6]
            )
    print(f"MLX {mx.__version__}, {mx.default_device().type.name}\n")
    headers = ["Work", "Method", "ms", "Times the floor", "Peak MB"]
    print(tabulate(rows, headers, "github", floatfmt=("", "", ".2f", ".2f", ".0f")))


if __name__ == "__main__":
    main()
