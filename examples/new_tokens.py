"""Teach a pretrained language model three new tokens, and train nothing else.

After training, "The word mouse<plural>" goes on with " mice". The result is saved as a small
folder, and loaded from there again. The data is a CSV file with the columns token, word, answer and
use ("train" or "test"). The pairs in word_pairs.csv are model-written.
"""

import argparse
import csv
import io
import random
import tempfile
from pathlib import Path

import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import slicenn.torch as snn
from slicenn import hf

COLUMNS = ("token", "word", "answer", "use")
BLANK = ' ,;\t"'  # all that a spreadsheet writes for an empty row


def read_pairs(file):
    """The training pairs and the held-out pairs."""
    text = Path(file).read_text(encoding="utf-8-sig")
    first_line = next((line for line in text.splitlines() if line.strip(BLANK)), "")
    delimiter = max(",;\t", key=first_line.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = (cells for cells in reader if "".join(cells).strip(BLANK))
    header = [name.strip().lower() for name in next(rows, COLUMNS)]
    if not set(COLUMNS) <= set(header):
        raise ValueError(f"it needs the header {','.join(COLUMNS)} first, not {first_line!r}")
    pairs = {"train": [], "test": []}
    for cells in rows:
        row = dict(zip(header, cells, strict=False))
        pair = {column: row.get(column, "").strip() for column in COLUMNS}
        if empty := [column for column in COLUMNS if not pair[column]]:
            raise ValueError(f"line {reader.line_num} needs its {empty[0]}: it has {cells!r}")
        use = pair.pop("use")
        if use.lower() not in pairs:
            raise ValueError(f"line {reader.line_num} needs train or test as its use, not {use!r}")
        pairs[use.lower()].append(pair)
    if not all(pairs.values()):
        raise ValueError("it needs both train and test rows")
    return pairs["train"], pairs["test"]


def prompt(pair):
    return f"The word {pair['word']}{pair['token']}"


def predict(model, tokenizer, pairs):
    """The logits at each answer's positions, the right ids there, and the pair each belongs to."""
    prompts = [tokenizer.encode(prompt(pair)) for pair in pairs]
    answers = [tokenizer.encode(f" {pair['answer']}", add_special_tokens=False) for pair in pairs]
    texts = [torch.tensor(p + a[:-1]) for p, a in zip(prompts, answers, strict=True)]
    # Padding on the right cannot affect what a causal model predicts before it.
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
    logits = model(ids, attention_mask=torch.ones_like(ids)).logits
    places = [
        (row, len(p) - 1 + i, target)
        for row, p in enumerate(prompts)
        for i, target in enumerate(answers[row])
    ]
    rows, columns, targets = torch.tensor(places).T
    return logits[rows, columns].float(), targets, rows


@torch.no_grad()
def report(title, model, tokenizer, pairs):
    print(f"\n{title}")
    for pair in {pair["token"]: pair for pair in reversed(pairs)}.values():
        inputs = tokenizer(prompt(pair), return_tensors="pt")
        ids = model.generate(
            **inputs, max_new_tokens=4, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        print(f"  {tokenizer.decode(ids[0])!r}")
    logits, targets, rows = predict(model, tokenizer, pairs)
    wrong = rows[logits.argmax(-1) != targets].unique()
    print(f"  held-out words right: {len(pairs) - len(wrong)} of {len(pairs)}")


def changed_outside(model, stock, ids):
    """The names of the tensors that differ from the stock model's, apart from the rows `ids`."""
    tables = {model.get_input_embeddings(), model.get_output_embeddings()}
    by_token = {name for name, module in model.named_modules() if module in tables}
    now, changed = model.state_dict(), []
    for name, before in stock.state_dict().items():
        after = now[name]
        if name.rpartition(".")[0] in by_token:
            old_rows = ~torch.isin(torch.arange(len(before)), torch.tensor(ids))
            before, after = before[old_rows], after[: len(before)][old_rows]
        if not torch.equal(*(t.flatten().view(torch.uint8) for t in (before, after))):
            changed.append(name)
    return changed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model")
    parser.add_argument("--data", default=Path(__file__).with_name("word_pairs.csv"))
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--save", type=Path, help="keep the trained model in this folder")
    args = parser.parse_args()
    try:
        train, test = read_pairs(args.data)
    except (OSError, ValueError, csv.Error) as error:
        parser.error(f"{args.data}: {error}")
    if args.save and args.save.is_file():
        parser.error(f"{args.save} is a file, and --save needs a folder")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
    tokens = list(dict.fromkeys(pair["token"] for pair in train + test))
    ids = hf.add_tokens(model, tokenizer, tokens)
    snn.train_only(model, "new")
    report("Before training", model, tokenizer, test)

    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    sampler = random.Random(0)
    for _ in (progress := trange(args.steps, desc="Training")):
        logits, targets, _ = predict(model, tokenizer, sampler.sample(train, min(24, len(train))))
        loss = torch.nn.functional.cross_entropy(logits, targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.2f}")
    report("After training", model, tokenizer, test)

    counts = snn.summary(model)
    print(f"\nTrained {counts.trainable:,} of {counts.total:,} numbers.")
    stock = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if changed := changed_outside(model, stock, ids):
        raise SystemExit(f"Frozen weights changed: {changed}")
    print("Every other weight is bit-identical to a freshly loaded model.")

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.save or Path(scratch)
        hf.save(model, tokenizer, folder)
        sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
        print(
            f"\nSaved {sum(sizes.values()):,} bytes to {args.save or 'a temporary folder'}: "
            f"{sizes['regions.safetensors']:,} for the new rows, and most of the rest for the "
            "tokenizer."
        )
        loaded, loaded_tokenizer = hf.load(folder)
    report("Loaded from that folder", loaded, loaded_tokenizer, test)


if __name__ == "__main__":
    main()
