"""Fine-tune a share of every linear layer, beside LoRA with as many parameters.

The data is a text file with a prompt, a tab and an answer on each line. Each method runs at
several multiples of its starting rate, and the table gives the loss on held-out answers.
"""

import argparse
import copy
import random
from pathlib import Path

import peft
import torch
from tabulate import tabulate
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import slicenn.torch as snn

RANK, BATCH = 8, 8
RATES = {
    "LoRA": 4e-3,
    "inputs by random": 3e-3,
    "inputs by gradient": 6e-4,
    "elements by gradient": 5e-4,
}


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear"))


def with_regions(model, method, share, batches):
    unit, by = method.split(" by ")
    scoring = {"loss": loss, "batches": batches} if by == "gradient" else {}
    snn.choose(model, share=share, unit=unit, by=by, **scoring)
    snn.train_only(model, "chosen")
    return model


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def batched(tokenizer, pairs):
    """Batches of ids, padded on the right, each with a mask of the answers' positions."""
    for start in range(0, len(pairs), BATCH):
        texts, masks = [], []
        for prompt, answer in pairs[start : start + BATCH]:
            first = tokenizer.encode(f"{prompt}\n")
            second = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
            texts.append(torch.tensor(first + second))
            masks.append(torch.arange(len(texts[-1])) >= len(first))
        yield [torch.nn.utils.rnn.pad_sequence(each, batch_first=True) for each in (texts, masks)]


def loss(model, batch):
    ids, answers = batch
    hidden = model.get_decoder()(ids, use_cache=False).last_hidden_state
    logits = model.get_output_embeddings()(hidden[:, :-1][answers[:, 1:]])
    return torch.nn.functional.cross_entropy(logits, ids[:, 1:][answers[:, 1:]])


@torch.no_grad()
def evaluate(model, batches):
    counts = [answers.sum() for _, answers in batches]
    return float(
        sum(n * loss(model, b) for n, b in zip(counts, batches, strict=True)) / sum(counts)
    )


def train(model, rate, batches):
    optimizer = torch.optim.AdamW(trainable(model), rate, weight_decay=0.0, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    for batch in tqdm(batches, leave=False):
        loss(model, batch).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--multiples", type=float, nargs="+", default=[0.5, 1, 2])
    parser.add_argument("--methods", nargs="+", choices=RATES, default=RATES)
    args = parser.parse_args(arguments)
    lines = args.pairs.read_text(encoding="utf-8-sig").splitlines()
    # Each prompt is used once, so that none is both trained on and held out.
    pairs = list(dict(line.split("\t", 1) for line in lines if "\t" in line).items())
    if len(pairs) < 5 * BATCH:
        parser.error(f"{args.pairs} needs {5 * BATCH} lines with a prompt, a tab and an answer")
    random.Random(0).shuffle(pairs)
    count = min(16, len(pairs) // BATCH // 5)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    batches = list(batched(tokenizer, pairs[: BATCH * (count + args.steps)]))
    held_out, batches = batches[:count], (batches[count:] * args.steps)[: args.steps]

    stock = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    layers = [m for m in stock.get_decoder().modules() if isinstance(m, torch.nn.Linear)]
    share = RANK * sum(sum(m.weight.shape) for m in layers) / sum(m.weight.numel() for m in layers)
    print(f"Held-out loss at the start: {evaluate(stock, held_out):.3f}")
    rows = []
    for method in args.methods:
        model = copy.deepcopy(stock)
        model = (
            with_lora(model)
            if method == "LoRA"
            else with_regions(model, method, share, batches[:4])
        )
        rates = [RATES[method] * multiple for multiple in args.multiples]
        found = {r: evaluate(train(copy.deepcopy(model), r, batches), held_out) for r in rates}
        best, *others = (f"{found[r]:.3f} ({r:g})" for r in sorted(found, key=found.get))
        rows.append(
            [method, f"{sum(p.numel() for p in trainable(model)):,}", best, ", ".join(others)]
        )
    print(tabulate(rows, ["Method", "Trains", "Best (rate)", "Other rates"], "github"))


if __name__ == "__main__":
    main()
