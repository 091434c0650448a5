"""What `untrained_tokens` finds in real models, whether any text uses it, and its cost at size."""

import argparse
import resource
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import transformers as tf
from tokenizers import Tokenizer, models

from slicenn import hf

# With some tokens of each that training cannot have reached, or is known not to have.
MODELS = {
    "distilbert/distilgpt2": range(177, 188),  # bytes that UTF-8 never has
    "openai-community/gpt2": range(177, 188),
    "HuggingFaceTB/SmolLM2-135M": [1, 2, *range(7, 17)],  # chat markers, and markers for code
    "HuggingFaceTB/SmolLM2-135M-Instruct": range(7, 17),
    "google-bert/bert-base-uncased": [*range(1, 100), *range(104, 999)],  # [unused0] and on
    "google-t5/t5-small": range(32000, 32070),  # more sentinels than a sequence has gaps
    "EleutherAI/pythia-70m": [1],  # padding, with packed sequences
}


def real_model(name, known, lines):
    config, tokenizer = tf.AutoConfig.from_pretrained(name), tf.AutoTokenizer.from_pretrained(name)
    model = getattr(tf, config.architectures[0]).from_pretrained(name)
    found = hf.untrained_tokens(model, tokenizer)
    encoded = tokenizer(lines, verbose=False)["input_ids"]
    counts = Counter(i for ids in encoded for i in ids)
    used = {tokenizer.decode(i): counts[i] for i in found if counts[i]}
    print(f"{name}: {len(found)} found, with {len(set(known) & set(found))} of {len(known)} known.")
    print(f"  Of the {len(counts):,} tokens that the text uses, it found {used or 'none'}")


def large_table(rows, width):
    """A bf16 table of rows that share a part, with every thousandth row untrained."""
    config = tf.LlamaConfig(vocab_size=rows, hidden_size=width, num_hidden_layers=0)
    with torch.device("meta"):
        model = tf.LlamaModel(config).bfloat16()
    table = model.to_empty(device="cpu").embed_tokens.weight.data
    shared, drift = torch.randn(2, width)
    for part in table.split(1000):
        part.copy_(shared + torch.randn(part.shape))
        part[0] = drift + 0.01 * torch.randn(width)
    words = Tokenizer(models.WordLevel({str(i): i for i in range(rows)}))
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=words)
    memory, start = peak(), time.process_time()
    found = hf.untrained_tokens(model, tokenizer)
    seconds, is_right = time.process_time() - start, found == list(range(0, rows, 1000))
    print(f"{rows:,} x {width:,} ({table.nbytes / 1e6:,.0f} MB): {seconds:.1f} processor seconds.")
    print(f"  The peak rose by {peak() - memory:.0f} MB. Exactly the planted rows: {is_right}")


def peak():
    """In megabytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="+", type=Path, help="files of ordinary text")
    parser.add_argument("--rows", type=int, default=256_000)
    parser.add_argument("--width", type=int, default=4096)
    args = parser.parse_args()
    torch.manual_seed(0)
    large_table(args.rows, args.width)  # first, while the process has its lowest peak
    lines = [
        line for file in args.text for line in file.read_text("utf-8").splitlines(keepends=True)
    ]
    print(f"{sum(map(len, lines)):,} characters of text")
    for name, known in MODELS.items():
        real_model(name, known, lines)


if __name__ == "__main__":
    main()
