"""How many tokens `extend_vocabulary` saves, and the time and memory that it takes."""

import argparse
import itertools
import resource
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from benchmarks.german import sentences
from slicenn import hf
from slicenn._cli.opening import open_model

DICTIONARY = Path("/usr/share/trans/de-en")  # Debian's trans-de-en
FORTUNES = Path("/usr/share/games/fortunes")  # Debian's fortunes-ru and fortunes-bg
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNTS = {"sentence-transformers/all-MiniLM-L6-v2": 500, "google-t5/t5-small": 1000, SMOLLM: 1000}
MOST_LINES = 16_000


def fortunes(language):
    for index in sorted(FORTUNES.glob(f"{language}/*.dat")):
        yield from index.with_suffix("").read_text(encoding="utf-8").splitlines()


def saving(name, lines, for_gguf=True):
    """Learn from nine lines in ten, and count the others' tokens with the exported tokenizer."""
    lines = list(dict.fromkeys(filter(None, map(str.strip, lines))))[:MOST_LINES]
    held_out = lines[::10]
    del lines[::10]

    def encoded(tokenizer):
        return list(itertools.chain(*tokenizer(held_out, add_special_tokens=False).input_ids))

    model, tokenizer = open_model(name)
    before = encoded(tokenizer)
    hf.extend_vocabulary(model, tokenizer, lines, COUNTS[name], for_gguf=for_gguf)
    with tempfile.TemporaryDirectory() as folder:
        hf.export_merged(model, tokenizer, folder)
        after = encoded(open_model(folder)[1])
    unknown = [ids.count(tokenizer.unk_token_id) for ids in (before, after)]
    return len(before), len(after), f"{1 - len(after) / len(before):.1%}", *unknown


def savings():
    texts = {"German": [german for german, _ in sentences(DICTIONARY)]}
    texts |= {"Russian": list(fortunes("ru")), "Bulgarian": list(fortunes("bg"))}
    rows = [(n, language, *saving(n, texts[language])) for n in COUNTS for language in texts]
    rows += [("for_gguf=False", k, *saving(SMOLLM, texts[k], for_gguf=False)) for k in texts]
    print(tabulate(rows, ("Model", "Text", "Tokens", "After", "Saved", "Unknown", "After")))


def first_lines(size):
    with DICTIONARY.open(encoding="utf-8") as opened:
        for line in opened:
            size -= len(line.encode())
            yield line
            if size <= 0:
                break


def peak():
    """In megabytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def memory(megabytes):
    """5,000 tokens from the dictionary's first 10 MB, repeated: more text, with the same words."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    sizes = {"vocab_size": len(tokenizer), "n_embd": 576, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    texts = itertools.chain(*(first_lines(10e6) for _ in range(megabytes // 10)))
    before, start = peak(), time.process_time()
    hf.extend_vocabulary(model, tokenizer, texts, 5000)
    seconds = time.process_time() - start
    print(f"{megabytes} MB in {seconds:.1f} s; the peak rose by {peak() - before:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--megabytes",
        type=int,
        choices=(10, 100, 1000),
        help="measure time and memory on this much text, and not the tokens that are saved",
    )
    megabytes = parser.parse_args().megabytes
    if megabytes is None:
        savings()
    else:
        memory(megabytes)


if __name__ == "__main__":
    main()
