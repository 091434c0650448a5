"""What `train_tokens` does for a model, on lines that it has not seen.

python -m benchmarks.teaching smollm German
"""

import argparse
import contextlib
import random
import time
from unittest import mock

import torch
import torch.nn.functional as F
from tabulate import tabulate

from benchmarks.german import sentences
from benchmarks.vocabulary import DICTIONARY, MOST_LINES, SMOLLM, fortunes
from slicenn import hf
from slicenn._cli.opening import open_model
from slicenn._core.tokenizer.texts import encode_each
from slicenn.hf._evaluation.scores import bits_per_byte, continues_text, total_loss
from slicenn.hf._teaching.distillation import Distillation

MODELS = {
    "smollm": (SMOLLM, 1000),
    "distilgpt2": ("distilbert/distilgpt2", 500),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", 500),
    "t5": ("google-t5/t5-small", 1000),
}
FORTUNES = {"Russian": "ru", "Spanish": "es", "Italian": "it"}
HELD_OUT = 300


def data(language):
    """Lines to train on, held-out lines, and held-out pairs of a German and an English sentence."""
    pairs = list(dict(sentences(DICTIONARY)).items())
    random.Random(0).shuffle(pairs)
    lines = [german for german, _ in pairs]
    if language != "German":
        lines = (line.strip() for line in fortunes(FORTUNES[language]))
        lines = [line for line in dict.fromkeys(lines) if len(line) > 20 and line[0].isalpha()]
        random.Random(0).shuffle(lines)
    return lines[HELD_OUT:MOST_LINES], lines[:HELD_OUT], pairs[:HELD_OUT]


def answer_loss(model, tokenizer, pairs, count):
    """The loss of each English sentence after its German one, over `count` tokens."""
    prompts = encode_each(tokenizer, (f"German: {german}\nEnglish:" for german, _ in pairs))
    answers = encode_each(tokenizer, (f" {english}" for _, english in pairs))
    return total_loss(model, list(zip(prompts, answers, strict=True))) / count


@torch.no_grad()
def embeddings(model, tokenizer, lines):
    """The mean of each line's last hidden states, as sentence-transformers takes it."""
    inputs = tokenizer(lines, padding=True, return_tensors="pt").to(model.device)
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    return (encoder(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1).float()


def scorer(model, tokenizer, language, lines, pairs):
    """A function that measures the model as it then is. Call this one before adding tokens."""
    english = [sentence for _, sentence in pairs]
    count = sum(map(len, encode_each(tokenizer, (f" {sentence}" for sentence in english))))
    texts = {language: lines, "English": english}
    old = (
        {} if continues_text(model) else {k: embeddings(model, tokenizer, texts[k]) for k in texts}
    )

    def scores():
        found = {"Tokens": sum(map(len, encode_each(tokenizer, lines)))}
        for name, text in texts.items():
            if old:
                similar = F.cosine_similarity(embeddings(model, tokenizer, text), old[name])
                found[f"{name}, distance"] = max(1 - similar.mean().item(), 0)
            else:
                found[f"{name}, bits/byte"] = bits_per_byte(model, tokenizer, text)
        if language == "German" and not old:
            found["Answer"] = answer_loss(model, tokenizer, pairs, count)
        return found

    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("language", choices=["German", *FORTUNES])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--writing-only", action="store_true", help="the baseline: next-token training alone"
    )
    args = parser.parse_args()
    (name, count), (lines, held_out, pairs) = MODELS[args.model], data(args.language)
    model, tokenizer = open_model(name, "float32")
    scores = scorer(model.to(args.device), tokenizer, args.language, held_out, pairs)
    rows = [{"Rows": "stock tokenizer", **scores()}]
    hf.extend_vocabulary(model, tokenizer, lines, count)
    rows.append({"Rows": "untrained", **scores()})
    no_reading = mock.patch.object(Distillation, "reading_loss", lambda *_: torch.zeros(()))
    with no_reading if args.writing_only else contextlib.nullcontext():
        start = time.perf_counter()
        hf.train_tokens(model, tokenizer, lines, steps=args.steps)
        seconds = round(time.perf_counter() - start)
    rows.append({"Rows": "trained", **scores(), "Seconds": seconds})
    print(tabulate(rows, "keys", "github", floatfmt=".4f"))


if __name__ == "__main__":
    main()
