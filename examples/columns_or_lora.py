"""Fine-tune some columns of every linear layer, beside LoRA with as many parameters.

A column's gradient needs only that column of the layer's input, so little is kept for the
backward pass. The default text is the language reference that comes with Python.
"""

import argparse
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
from tabulate import tabulate
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import slicenn.torch as snn
from slicenn import at

RANK = 8


def with_columns(model):
    for path, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear) and layer is not model.get_output_embeddings():
            count = round(RANK * (layer.in_features + layer.out_features) / layer.out_features)
            snn.split(model, path, {"columns": at[:, :count]})
    snn.train_only(model, "columns")
    return model


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear"))


def train(model, rate, passages, held_out, steps):
    """The trainable count, the median step time, and the held-out loss at every tenth step."""

    def loss(ids):
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    def evaluate():
        with torch.no_grad():
            return statistics.mean(loss(ids).item() for ids in held_out)

    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer, times, curve = torch.optim.AdamW(parameters, rate), [], {"0": evaluate()}
    for step in trange(1, steps + 1, leave=False):
        start = time.perf_counter()
        loss(passages[step % len(passages)]).backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
        if step % 10 == 0 or step == steps:
            curve[str(step)] = evaluate()
    return {
        "trains": f"{sum(p.numel() for p in parameters):,}",
        "s/step": round(statistics.median(times), 2),
    } | curve


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a text file to train on")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3])
    args = parser.parse_args()

    # Topics share paragraphs. Each is used once, so that none is both trained on and held out.
    text = args.text.read_text(encoding="utf-8") if args.text else "\n\n".join(topics.values())
    text = "\n\n".join(dict.fromkeys(text.split("\n\n")))
    ids = AutoTokenizer.from_pretrained(args.model)(
        text, return_tensors="pt", verbose=False
    ).input_ids
    passages = ids.split(256, dim=1)[:-1]
    if len(passages) < 5:
        parser.error("the text must be longer than 1,280 tokens")
    torch.manual_seed(0)
    passages = [passages[i] for i in torch.randperm(len(passages))]

    rows = []
    for name, prepare in (("columns", with_columns), ("LoRA", with_lora)):
        for rate in args.rates:
            model = prepare(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32))
            results = train(model, rate, passages[4:], passages[:4], args.steps)
            rows.append({"method": name, "rate": rate} | results)
    print("Held-out loss after each number of steps:")
    print(tabulate(rows, "keys", "github", floatfmt=".5g"))


if __name__ == "__main__":
    main()
