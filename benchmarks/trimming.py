"""Trim real models, and compare each with its original on news from another source.

The models are trimmed for the whole sentences of the Ding dictionary (Debian's `trans-de-en`), or
for Tatoeba's Russian and Chinese (`data/tatoeba/v1` of facebookresearch/LASER). The news is
`NTREX-128` of MicrosoftTranslator/NTREX.
"""

import argparse
import itertools
import math
import random
import sys
import tempfile
from pathlib import Path

import torch
import transformers as tf
from sentence_transformers import SentenceTransformer
from tabulate import tabulate

from benchmarks.german import sentences
from slicenn import hf
from slicenn.hf._evaluation import scores, tasks

XLM_R = "FacebookAI/xlm-roberta-base"
MINI_LM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MULTILINGUAL = [
    *((language, None) for language in ("German", "Russian", "Chinese")),
    *(("German", size) for size in (96_000, 48_000, 24_000)),
]
TRIMS = {
    XLM_R: MULTILINGUAL,
    MINI_LM: MULTILINGUAL,
    SMOL_LM: [("English", size) for size in (None, 36_000, 24_000, 12_000)],
}
NEWS = {"German": "ref.deu", "Russian": "ref.rus", "Chinese": "ref.zho-CN", "English": "src.eng"}
EVERY = 10  # the drift is measured on one sentence in so many
CONTROLS = 8  # of those that split as before, an encoder runs on so many, and must not drift
HEADERS = ("Model", "Text", "Size", "Tokens", "Parameters", "Split as before", "Drift")


def opened(name):
    if name == MINI_LM:
        model = SentenceTransformer(name, device="cpu")
        return model, model.tokenizer
    auto_class = tf.AutoModel if name == XLM_R else tf.AutoModelForCausalLM
    model = auto_class.from_pretrained(name, dtype=torch.float32)
    return model, tf.AutoTokenizer.from_pretrained(name)


def lines_of(file):
    return file.read_text(encoding="utf-8").splitlines()


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def round_trips(tokenizer, news):
    """What some news and random characters from all of Unicode decode to."""
    generator = random.Random(0)
    characters = [chr(generator.randrange(0x20, 0xD800)) for _ in range(5_000)]
    return tokenizer.batch_decode(tokenizer([*news, *characters, "🙂🦓\t\r\n  x"]).input_ids)


class Stock:
    """An untrimmed model, which runs on each sentence at most once."""

    def __init__(self, name):
        self.model, self.tokenizer = opened(name)
        self._embeddings, self._bits = {}, None

    def cosines(self, model, tokenizer, lines):
        if new := [line for line in lines if line not in self._embeddings]:
            self._embeddings |= zip(new, tasks.embed(self.model, self.tokenizer, new), strict=True)
        embeddings = tasks.embed(model, tokenizer, lines) if lines else []
        return [float(self._embeddings[s] @ e) for s, e in zip(lines, embeddings, strict=True)]

    @torch.no_grad()
    def drift(self, model, tokenizer, lines, is_same):
        if tasks.task_of(model, tokenizer) == "write":
            self._bits = self._bits or scores.bits_per_byte(self.model, self.tokenizer, lines)
            bits = scores.bits_per_byte(model, tokenizer, lines)
            return f"bits per byte {self._bits:.3f} → {bits:.3f} ({bits / self._bits - 1:+.1%})"
        changed = [line for line, same in zip(lines, is_same, strict=True) if not same]
        controls = list(itertools.compress(lines, is_same))[:CONTROLS]
        assert min(self.cosines(model, tokenizer, controls)) > 0.99999, "the same tokens drift"
        cosines = sorted(self.cosines(model, tokenizer, changed) + [1.0] * sum(is_same))
        worst = cosines[: math.ceil(len(cosines) / 100)]
        means = [sum(some) / len(some) for some in (cosines, worst)]
        return "cosine {:.4f}, worst hundredth {:.4f}".format(*means)


def measure(name, stock, texts, news, size):
    model, tokenizer = opened(name)
    kept = hf.trim_vocabulary(model, tokenizer, texts, size=size)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    assert len(tokenizer) == (size or len(kept)), "the size is not met"
    assert round_trips(tokenizer, news) == round_trips(stock.tokenizer, news), "some text is lost"
    splits = zip(tokenizer(news).input_ids, stock.tokenizer(news).input_ids, strict=True)
    is_same = [[kept[i] for i in new] == old for new, old in splits]
    return (
        f"{len(kept):,} ({len(kept) / len(stock.tokenizer):.0%})",
        f"{parameters(stock.model) / 1e6:.0f}M → {parameters(model) / 1e6:.0f}M",
        f"{sum(is_same) / len(news):.1%}",
        stock.drift(model, tokenizer, news[::EVERY], is_same[::EVERY]),
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=TRIMS, help="the default is all")
    parser.add_argument("--dictionary", type=Path, default="/usr/share/trans/de-en")
    parser.add_argument("--tatoeba", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--ntrex", type=Path, required=True, metavar="FOLDER")
    args = parser.parse_args(arguments)
    tf.logging.set_verbosity_error()
    german, english = zip(*sentences(args.dictionary), strict=True)
    texts = {"German": german, "English": english}
    for language, code in (("Russian", "rus"), ("Chinese", "cmn")):
        texts[language] = lines_of(args.tatoeba / f"tatoeba.{code}-eng.{code}")
    print(", ".join(f"{len(lines):,} {language} sentences" for language, lines in texts.items()))
    rows = []
    for name in args.model or TRIMS:
        stock = Stock(name)
        for language, size in TRIMS[name]:
            news = lines_of(args.ntrex / f"newstest2019-{NEWS[language]}.txt")
            figures = measure(name, stock, texts[language], news, size)
            rows.append((name.partition("/")[2], language, size or "default", *figures))
            print(*rows[-1], file=sys.stderr)
    print(tabulate(rows, HEADERS, tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()
