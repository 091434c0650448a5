"""The CPU seconds of each step of a short `train_tokens`, for where a whole run takes too long.

    python benchmarks/teaching_steps.py HuggingFaceTB/SmolLM2-135M-Instruct german.txt

It also runs on release 0.3. For a processor without AVX-512, set ATEN_CPU_CAPABILITY=avx2,
ONEDNN_MAX_CPU_ISA=AVX2 and MKL_ENABLE_INSTRUCTIONS=AVX2. A decoder's steps are of two kinds: in the
first half of a run, three in four stop at an early layer.
"""

import argparse
import itertools
import time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoModelForCausalLM, AutoTokenizer

from slicenn import hf


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a decoder with tied tables, which has one optimizer")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=8)
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    lines, times = args.text.read_text(encoding="utf-8").splitlines(), []
    hf.extend_vocabulary(model, tokenizer, lines, args.tokens)
    register_optimizer_step_post_hook(lambda *_: times.append(time.process_time()))
    hf.train_tokens(model, tokenizer, lines, steps=args.steps)
    print("From the second step on:", *(f"{b - a:.2f}" for a, b in itertools.pairwise(times)))


if __name__ == "__main__":
    main()
