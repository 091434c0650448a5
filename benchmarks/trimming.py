"""Trim real models for German, and compare each with its original after reopening the folder.

The text is the whole sentences of the Ding dictionary (Debian's `trans-de-en`). Every twentieth is
held out, to see how much longer unseen text becomes.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import torch
import transformers as tf
from tabulate import tabulate

from benchmarks.german import sentences
from slicenn import hf

MODELS = {
    "FacebookAI/xlm-roberta-base": tf.AutoModelForMaskedLM,
    "HuggingFaceTB/SmolLM2-135M-Instruct": tf.AutoModelForCausalLM,
    "google-bert/bert-base-uncased": tf.AutoModelForMaskedLM,
    "distilbert/distilgpt2": tf.AutoModelForCausalLM,
    "google-t5/t5-small": tf.AutoModelForSeq2SeqLM,
}
COMPARED = 16  # sentences whose logits are compared
HEADERS = ("Model", "Tokens", "Parameters", "Logits differ by", "Held-out tokens", "CPU seconds")


def opened(auto_class, name):
    model = auto_class.from_pretrained(name, dtype=torch.float32)
    return model, tf.AutoTokenizer.from_pretrained(name)


@torch.no_grad()
def logits(model, tokenizer, text):
    ids = tokenizer(text, return_tensors="pt").input_ids
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, **more).logits


def other_texts(tokenizer):
    """The text of every token in the vocabulary, and random characters from all of Unicode."""
    ids, generator = range(len(tokenizer)), random.Random(0)
    characters = [chr(generator.randrange(0x20, 0xD800)) for _ in range(20_000)]
    tokens = [tokenizer.decode(ids[start : start + 20]) for start in ids[::20]]
    return [*tokens, " ".join(characters[:500]), *characters, "🙂🦓\t\r\n  x"]


def round_trips(tokenizer, texts):
    return tokenizer.batch_decode(tokenizer(texts).input_ids)


def measure(name, texts, held_out):
    model, stock = opened(MODELS[name], name)
    expected = [logits(model, stock, text) for text in texts[:COMPARED]]
    size, tokenizer = model.num_parameters(), tf.AutoTokenizer.from_pretrained(name)
    start = time.process_time()
    kept = hf.trim_vocabulary(model, tokenizer, texts)
    seconds = time.process_time() - start
    with tempfile.TemporaryDirectory() as folder:
        hf.export_merged(model, tokenizer, folder)
        model, tokenizer = opened(MODELS[name], folder)
        found = [logits(model, tokenizer, text) for text in texts[:COMPARED]]
    difference = max((a - b[..., kept]).abs().max() for a, b in zip(found, expected, strict=True))
    as_old = [[kept[i] for i in ids] for ids in tokenizer(texts).input_ids]
    assert as_old == stock(texts).input_ids, "the texts split otherwise"
    others = held_out + other_texts(stock)
    assert round_trips(tokenizer, others) == round_trips(stock, others), "some text is lost"
    old, new = (sum(map(len, t(held_out).input_ids)) for t in (stock, tokenizer))
    left = model.num_parameters()
    return (
        name.partition("/")[2],
        f"{len(stock):,} → {len(tokenizer):,}",
        f"{size / 1e6:.0f}M → {left / 1e6:.0f}M ({left / size:.0%})",
        f"{difference:.1g}",
        f"{new / old - 1:+.1%}",
        f"{seconds:.0f}",
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=MODELS, help="the default is all")
    parser.add_argument("--dictionary", type=Path, default="/usr/share/trans/de-en")
    args = parser.parse_args(arguments)
    tf.logging.set_verbosity_error()
    german = list(dict.fromkeys(pair[0] for pair in sentences(args.dictionary)))
    texts = [text for number, text in enumerate(german) if number % 20]
    print(f"{len(texts):,} sentences, and {len(german[::20]):,} held out")
    rows = [measure(name, texts, german[::20]) for name in args.model or MODELS]
    print(tabulate(rows, HEADERS, tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()
