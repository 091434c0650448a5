"""Give a language model real tokens for a new language or field, and train only their rows.

The text file has one sentence or paragraph on each line. Some lines are held out, and on those the
script reports the number of tokens and the bits per byte, which does not depend on the tokenizer.
With --keep, text that the model already knows is mixed into the training, and measured likewise.
"""

import argparse
import math
import random
import textwrap
from pathlib import Path

import torch
import torch.nn.functional as F
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import slicenn.hf
import slicenn.torch as snn

LONGEST = 256  # characters; a longer line is cut between words
BATCH = 200  # tokens


def read_lines(file, held_out):
    """The distinct lines, shuffled: those to train on, and those held out."""
    lines = {}
    with open(file, encoding="utf-8-sig") as opened:
        for line in opened:
            lines |= dict.fromkeys(textwrap.wrap(line.strip(), LONGEST))
    if len(lines) < 10:
        raise ValueError("it needs ten different lines at the least")
    lines = random.Random(0).sample(list(lines), len(lines))
    held_out = min(held_out, len(lines) // 5)
    return lines[held_out:], lines[:held_out]


def batches(tokenizer, lines):
    """Inputs and targets. Lines of one length go together, so that no time is spent on padding."""
    # A line follows a line break. After its start token, a chat model expects a role instead.
    start, by_length = tokenizer.encode("\n"), {}
    for ids in tokenizer(lines, add_special_tokens=False)["input_ids"]:
        by_length.setdefault(len(ids), []).append(start + ids)
    return [
        (batch[:, :-1], batch[:, len(start) :])
        for length, rows in by_length.items()
        for batch in torch.tensor(rows).tensor_split(math.ceil(len(rows) / max(1, BATCH // length)))
    ]


def nats(model, inputs, targets):
    logits = model(inputs.to(model.device), use_cache=False).logits[:, -targets.shape[1] :]
    return F.cross_entropy(
        logits.flatten(0, 1), targets.flatten().to(model.device), reduction="sum"
    )


@torch.no_grad()
def measure(model, tokenizer, lines):
    """The number of tokens, and the bits per byte."""
    found = batches(tokenizer, lines)
    total = sum(nats(model, *batch).item() for batch in tqdm(found, "Measuring", leave=False))
    size = sum(len(line.encode()) for line in lines)
    return sum(targets.numel() for _, targets in found), total / math.log(2) / size


def train(model, data, steps, rate):
    # The rows are a matrix of their own, so Muon can take them. It learns them faster than Adam.
    rows = snn.leaves(model, "*.weight:new").values()
    optimizer = torch.optim.Muon(rows, rate, 0, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, 1, 2 * (1 - step / steps))
    )
    sampler = random.Random(0)
    order = (batch for _ in range(steps) for batch in sampler.sample(data, len(data)))
    for _ in (progress := tqdm(range(steps), "Training")):
        inputs, targets = next(order)
        loss = nats(model, inputs, targets)
        (loss / BATCH).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item() / targets.numel():.2f}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="in the new language, as UTF-8")
    parser.add_argument("--keep", type=Path, help="text in a language that should not suffer")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=450)
    parser.add_argument("--rate", type=float, default=5e-3)
    parser.add_argument("--held-out", type=int, default=300, help="lines of each file")
    parser.add_argument("--save", type=Path, help="write the new tokens to this file")
    args = parser.parse_args(arguments)
    if min(args.tokens, args.steps, args.held_out) < 1:
        parser.error("--tokens, --steps and --held-out must be at least 1")
    if args.save and not args.save.parent.is_dir():
        parser.error(f"{args.save}: its folder does not exist")
    training, held_out = {}, {}
    for file in filter(None, (args.text, args.keep)):
        try:
            training[file], held_out[file] = read_lines(file, args.held_out)
        except (OSError, ValueError) as error:
            parser.error(f"{file}: {error}")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
    model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    before = {file: measure(model, tokenizer, lines) for file, lines in held_out.items()}

    slicenn.hf.extend_vocabulary(model, tokenizer, training[args.text], args.tokens)
    snn.train_only(model, "*.weight:new")
    lines = training[args.text]
    data = batches(tokenizer, lines + training.get(args.keep, [])[: len(lines) // 6])
    train(model, data, args.steps, args.rate)
    if args.save:
        slicenn.hf.save_tokens(model, tokenizer, args.save, "new")

    for file, lines in held_out.items():
        (old_count, old_bits), (count, bits) = before[file], measure(model, tokenizer, lines)
        print(
            f"{file.name}: {old_count:,} -> {count:,} tokens ({count / old_count - 1:+.1%}), "
            f"{old_bits:.3f} -> {bits:.3f} bits per byte ({bits / old_bits - 1:+.1%})"
        )


if __name__ == "__main__":
    main()
