"""The processor time and peak memory of `extend_vocabulary`, on the start of a text file."""

import argparse
import itertools
import resource
import sys
import time

from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import slicenn.hf


def lines(file, size):
    with open(file, encoding="utf-8") as opened:
        for line in opened:
            size -= len(line.encode())
            yield line
            if size <= 0:
                break


def peak():
    """In megabytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--megabytes", type=float, default=10)
    parser.add_argument("--repeat", type=int, default=1, help="more text, with the same words")
    parser.add_argument("--tokens", type=int, default=5000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args(arguments)
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    sizes = {"vocab_size": len(tokenizer), "n_embd": 576, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    texts = itertools.chain(*(lines(args.text, args.megabytes * 1e6) for _ in range(args.repeat)))
    memory, start = peak(), time.process_time()
    ids = slicenn.hf.extend_vocabulary(model, tokenizer, texts, args.tokens)
    seconds = time.process_time() - start
    print(f"{len(ids):,} tokens in {seconds:.1f} s; the peak rose by {peak() - memory:.0f} MB")


if __name__ == "__main__":
    main()
