"""Train new tokens and 2% of a 4-bit model, then load the file on three other copies of it.

They are a fresh NF4 model, the model in floats, and a 4-bit model in mlx-lm. It needs
bitsandbytes and the `mlx` extra. The task and its data are those of new_tokens.py.
"""

import argparse
import random
import runpy
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx.nn
import mlx_lm
import numpy as np
import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import slicenn.hf
import slicenn.mlx
import slicenn.torch as snn

TASK = runpy.run_path(str(Path(__file__).with_name("new_tokens.py")))
NF4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")


def load(name, quantization=None):
    options = {"quantization_config": quantization, "device_map": "cpu"} if quantization else {}
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
    return model.train(), AutoTokenizer.from_pretrained(name)


def train(model, tokenizer, pairs, steps):
    groups = snn.param_groups(model, {"new": {"lr": 1e-2}, "chosen": {"lr": 1e-3}})
    optimizer, sampler = torch.optim.AdamW(groups), random.Random(0)
    for _ in trange(steps, desc="Training"):
        logits, targets, _ = TASK["predict"](model, tokenizer, sampler.sample(pairs, 16))
        torch.nn.functional.cross_entropy(logits, targets).backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def report(title, logits_of, tokenizer, pairs):
    logits, targets, _ = TASK["predict"](logits_of, tokenizer, pairs)
    print(f"{title}: held-out loss {torch.nn.functional.cross_entropy(logits, targets):.3f}")


class FromMlx:
    """An mlx-lm model, called as one of transformers is."""

    def __init__(self, model):
        self.model = model

    def __call__(self, ids, attention_mask):
        self.logits = torch.tensor(np.array(self.model(mx.array(ids.numpy())).astype(mx.float32)))
        return self


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    pairs, held_out = TASK["read_pairs"](Path(__file__).with_name("word_pairs.csv"))

    model, tokenizer = load(args.model, NF4)
    slicenn.hf.add_tokens(model, tokenizer, list(dict.fromkeys(pair["token"] for pair in pairs)))
    snn.choose(model, share=0.02)
    snn.train_only(model, "new", "chosen")
    before = snn.snapshot(model, "rest")
    report("Before training", model, tokenizer, held_out)
    train(model, tokenizer, pairs, args.steps)
    report("Trained in NF4", model, tokenizer, held_out)
    before.assert_unchanged()

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "trained.safetensors")
        slicenn.hf.save_tokens(model, tokenizer, file)
        print(f"The file has {file.stat().st_size:,} bytes.")
        for title, quantization in {"A fresh NF4 model": NF4, "Floats": None}.items():
            model, tokenizer = load(args.model, quantization)
            slicenn.hf.load_tokens(model, tokenizer, file)
            report(title, model, tokenizer, held_out)
        model, tokenizer = mlx_lm.load(args.model)
        model.set_dtype(mx.float32)
        mlx.nn.quantize(model, group_size=32, bits=4)
        slicenn.mlx.lm.load_tokens(model, tokenizer, file)
        report("4 bits in mlx-lm", FromMlx(model), tokenizer, held_out)


if __name__ == "__main__":
    main()
