"""What `export_merged` costs in time and memory, at one size and at ten times that size.

python -m benchmarks.exporting

A random bf16 Llama has three tokens' rows split off, and either 1% chosen or a LoRA of
rank 8. The peer is `save_pretrained` of the stock model, which merges nothing. Linux only.
"""

import argparse
import ctypes
import gc
import re
import shutil
import tempfile
import threading
import time
from pathlib import Path

import peft
import torch
import transformers as tf
from tabulate import tabulate

import slicenn.torch as snn
from slicenn import hf


def private_megabytes():
    """The memory that no file backs. A checkpoint's mapped pages can be dropped at any time."""
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def cost(call):
    """The calling thread's CPU seconds, and the most megabytes that the call adds."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # else the call reuses memory that was freed before
    samples, done = [private_megabytes()], threading.Event()

    def watch():
        while not done.wait(0.002):
            samples.append(private_megabytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.thread_time()
    call()
    seconds = time.thread_time() - start
    done.set()
    watcher.join()
    return f"{seconds:.1f} s, {max(samples) - samples[0]:.0f} MB"


def write_base(layers, folder):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
    config = tf.LlamaConfig(vocab_size=8192, num_hidden_layers=layers, **sizes)
    with torch.device("meta"):
        model = tf.LlamaForCausalLM(config).to(torch.bfloat16)
    noise = torch.randn(2**23, dtype=torch.bfloat16) / 50
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.view(-1).copy_(noise[: parameter.numel()])
    model.save_pretrained(folder)
    return model.num_parameters()


def measure(layers, folder):
    base, out = folder / "base", folder / "out"
    row = {"parameters": f"{write_base(layers, base) / 1e9:.2f} billion"}
    row["checkpoint"] = f"{(base / 'model.safetensors').stat().st_size / 1e6:.0f} MB"
    for method in ("save_pretrained", "1% chosen", "LoRA"):
        model = tf.AutoModelForCausalLM.from_pretrained(base)
        if method == "save_pretrained":
            row[method] = cost(lambda model=model: model.save_pretrained(out))
        else:
            hf.split_tokens(model, [5, 6, 7])
            if method == "LoRA":
                model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
            else:
                snn.choose(model, share=0.01)
            row[method] = cost(lambda model=model: hf.export_merged(model, None, out))
        shutil.rmtree(out)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[7, 82])
    args = parser.parse_args()
    torch.set_num_threads(1)
    tf.utils.logging.disable_progress_bar()
    rows = []
    for layers in args.layers:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(layers, Path(folder)))
    print("CPU seconds on one thread, and peak memory beyond the loaded model:")
    print(tabulate(rows, "keys", tablefmt="github"))


if __name__ == "__main__":
    main()
