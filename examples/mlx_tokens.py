"""Teach an mlx-lm model two new tokens, then move them to transformers, back, and into 4 bits.

The model learns to end a review with <good> or <bad>, and only those two rows train. The reviews
are model-written. It needs the mlx and hf extras. On Linux, preload OpenBLAS: see docs/mlx.md.
"""

import argparse
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import mlx_lm
import numpy as np
import torch
from mlx_lm.tuner.trainer import TrainingArgs, train
from mlx_lm.utils import save
from transformers import AutoModelForCausalLM, AutoTokenizer

import slicenn.hf
import slicenn.mlx as snn
import slicenn.torch
from slicenn.mlx import lm

REVIEWS = {
    "<good>": [
        "I loved every minute.",
        "A wonderful meal.",
        "The staff were lovely.",
        "Works perfectly.",
        "Best book I have read.",
        "Great value, very happy.",
    ],
    "<bad>": [
        "I hated every minute.",
        "A terrible meal.",
        "The staff were rude.",
        "Broke after a day.",
        "Worst book I have read.",
        "A waste of money.",
    ],
}
PROMPT = "Review: {} In one word, it was"
TEXTS = [PROMPT.format(review) + token for token in REVIEWS for review in REVIEWS[token]]
UNSEEN = ["A delightful film.", "An awful, boring film."]


def load_in_mlx(name):
    model, tokenizer, config = mlx_lm.load(name, return_config=True)
    model.set_dtype(mx.float32)  # half precision is slow on a CPU
    return model, tokenizer, config


def show(title, model, tokenizer):
    print(f"\n{title}")
    for prompt in map(PROMPT.format, UNSEEN):
        print(f"  {prompt}{mlx_lm.generate(model, tokenizer, prompt, max_tokens=1)}")


def compare(title, ours, theirs, tokenizer):
    ids = [tokenizer.encode(TEXTS[0] + TEXTS[-1])]
    with torch.no_grad():
        expected = theirs(torch.tensor(ids)).logits.numpy()
    print(f"{title}: logits differ by {np.abs(np.array(ours(mx.array(ids))) - expected).max():.1e}")


def train_in_mlx(model, tokenizer, steps, folder):
    lm.add_tokens(model, tokenizer, list(REVIEWS), init={"<good>": " fine", "<bad>": " fine"})
    snn.train_only(model, "new")
    before, data = snn.snapshot(model), [(tokenizer.encode(text), 0) for text in TEXTS]
    np.random.seed(0)  # the trainer shuffles with it
    np.random.shuffle(data)
    args = TrainingArgs(batch_size=4, iters=steps, adapter_file=folder / "adapters.safetensors")
    train(model, optim.Adam(optim.linear_schedule(3e-3, 0.0, steps)), data, args=args)
    print(f"\nChanged by training: {', '.join(before.moved())}")


def train_in_transformers(model, tokenizer):
    slicenn.torch.train_only(model, "new")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for text in TEXTS:
        ids = torch.tensor([tokenizer.encode(text)])
        model(ids, labels=ids).loss.backward()
    optimizer.step()


def run(name, steps, folder):
    file = folder / "tokens.safetensors"
    model, tokenizer, config = load_in_mlx(name)
    train_in_mlx(model, tokenizer, steps, folder)
    show("Trained with mlx-lm's trainer", model, tokenizer)
    lm.save_tokens(model, tokenizer, file)
    print(f"\nThe tokens take {file.stat().st_size:,} bytes.")

    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    their_tokenizer = AutoTokenizer.from_pretrained(name)
    slicenn.hf.load_tokens(theirs, their_tokenizer, file)
    compare("From MLX to transformers", model, theirs, their_tokenizer)

    snn.merge(model)
    config["vocab_size"] = model.args.vocab_size
    source = name if Path(name).exists() else mlx_lm.utils.hf_repo_to_path(name)
    save(folder / "merged", source, model, tokenizer, config)

    train_in_transformers(theirs, their_tokenizer)
    slicenn.hf.save_tokens(theirs, their_tokenizer, file)
    model, tokenizer, _ = load_in_mlx(name)
    lm.load_tokens(model, tokenizer, file)
    compare("Trained further, and back to MLX", model, theirs, their_tokenizer)

    model, tokenizer, _ = load_in_mlx(name)
    nn.quantize(model, bits=4)
    lm.load_tokens(model, tokenizer, file)
    show("The same file in a 4-bit model", model, tokenizer)
    show("Merged, saved, and opened by stock mlx-lm", *mlx_lm.load(str(folder / "merged")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=24)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        run(args.model, args.steps, Path(folder))


if __name__ == "__main__":
    main()
