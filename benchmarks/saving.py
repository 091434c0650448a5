"""What identifying a model costs: at the first verb, at a save, and at a load.

python -m benchmarks.saving
python -m benchmarks.saving --folders

The model is a stack of square linear layers that gains one row, so nearly all of the time goes to
reading weights that did not change. Times are scaled to a billion parameters.

With --folders it is a transformers model from a bf16 checkpoint, at two sizes, and `hf.save` reads
that checkpoint again. Memory is the most that the process's private memory rose, on Linux.
That includes what glibc keeps of freed memory, unless MALLOC_MMAP_THRESHOLD_=1048576 is set.
"""

import argparse
import multiprocessing
import re
import statistics
import tempfile
import threading
import time
from pathlib import Path

import mlx.core as mx
import mlx.nn
import torch
import transformers as tf
from tabulate import tabulate

import slicenn.mlx
import slicenn.torch
from slicenn import hf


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


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measured(call):
    """The call's CPU seconds, and by how many megabytes it raised the private memory at most."""
    sizes, done, sampling = [private_bytes()], threading.Event(), []

    def sample():
        while not done.wait(0.002):
            sizes.append(private_bytes())
        sampling.append(time.thread_time())

    (sampler := threading.Thread(target=sample)).start()
    _, cpu = timed(call)
    done.set()
    sampler.join()
    return cpu - sampling[0], (max(sizes) - sizes[0]) / 1e6


def write_checkpoint(kind, layers, folder):
    sizes = {"vocab_size": 8192, "hidden_size": 1024, "num_attention_heads": 8}
    sizes |= {"num_hidden_layers": layers, "intermediate_size": 3072, "num_key_value_heads": 8}
    experts = {"intermediate_size": 384, "num_local_experts": 8}
    config = tf.MixtralConfig(**sizes | experts) if kind == "experts" else tf.LlamaConfig(**sizes)
    with torch.device("meta"):
        model = tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    values = torch.randn(2**24).bfloat16()  # drawing each weight would take longer than the rest
    for number, weight in enumerate(model.to_empty(device="cpu").parameters()):
        weight.data.copy_(values[number:][: weight.numel()].view_as(weight))
    model.save_pretrained(folder / "base")


def save_twice(dtype, folder):
    model = tf.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=dtype)
    hf.split_tokens(model, range(100))
    first, later = (measured(lambda: hf.save(model, None, folder / "saved")) for _ in range(2))
    return {
        "parameters (millions)": round(model.num_parameters() / 1e6),
        "largest weight (MB)": round(max(p.nbytes for p in model.parameters()) / 1e6),
        "first save (CPU s)": round(first[0], 1),
        "its memory (MB)": round(first[1]),
        "later save (CPU s)": round(later[0], 1),
    }


def folders():
    """Each step has a fresh process, so that none reuses memory that another has freed."""
    rows, _ = [], (tf.LlamaForCausalLM, tf.MixtralForCausalLM)  # imported once, before the forks
    tf.logging.disable_progress_bar()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for kind, dtypes in {"dense": ["bfloat16", "float32"], "experts": ["bfloat16"]}.items():
            for count in (4, 51):  # layers, for 71 and 711 million parameters
                with tempfile.TemporaryDirectory() as folder:
                    pool.apply(write_checkpoint, (kind, count, Path(folder)))
                    for dtype in dtypes:
                        figures = pool.apply(save_twice, (dtype, Path(folder)))
                        rows.append({"model": kind, "loaded in": dtype, **figures})
    print(tabulate(rows, "keys", tablefmt="github"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu", help="for torch")
    parser.add_argument("--folders", action="store_true", help="measure hf.save instead")
    args = parser.parse_args()
    if args.folders:
        folders()
        return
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
                    times = zip(*(one[call] for one in rounds), strict=True)
                    wall, cpu = (statistics.median(clock) / billions for clock in times)
                    row[call] = f"{wall:.2f} ({cpu:.2f})"
                rows.append(row)
    print(f"Seconds for each billion parameters (CPU seconds), measured on {billions:.2f} billion:")
    print(tabulate(rows, "keys", tablefmt="github"))


if __name__ == "__main__":
    main()
