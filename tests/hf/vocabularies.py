"""Small tokenizers of each kind, trained on a few English sentences, and a model to fit one."""

import copy
import functools
import json
import math
import random
import re
import tempfile
from collections import Counter
from pathlib import Path

import transformers as tf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tests.hf.models import DECODER

ENGLISH = [
    "The miller lives in Paris and the singer lives in Berlin.",
    "In Paris the nights are long, and in Berlin the days are light.",
    "A quick brown fox jumps over the lazy dog, 12 times or 3456789 or 0!",
]
GERMAN = [
    "Der Müller wohnt nicht in München, und die Sängerin wohnt nicht in Köln.",
    "Die Nächte sind nicht länger als die Tage, 2024 und 2024.",
    "Über die Brücke läuft der Müller nicht.\nDie Brücke ist schön.",
]
SPECIAL = ["<unk>", "<s>", "</s>"]


def _trained(model, splitter, trainer, normalizer=None):
    inner = Tokenizer(model)
    inner.normalizer, inner.pre_tokenizer = normalizer, splitter
    inner.train_from_iterator(ENGLISH * 3, trainer)
    return json.loads(inner.to_str())["model"]


def _bpe(splitter, model=None, **options):
    trainer = trainers.BpeTrainer(vocab_size=1000, show_progress=False, **options)
    found = _trained(model or models.BPE(), splitter, trainer)
    return {"vocab": found["vocab"], "merges": list(map(tuple, found["merges"]))}


def opened(name, vocab, merges=(), **settings):
    """A class of transformers, from the files that every version of it reads."""
    files = {
        "vocab.json": json.dumps(vocab),
        "vocab.txt": "\n".join(sorted(vocab, key=vocab.get)),
        "merges.txt": "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges),
        "tokenizer_config.json": json.dumps({"tokenizer_class": name, **settings}),
    }
    with tempfile.TemporaryDirectory() as folder:
        for file, text in files.items():
            Path(folder, file).write_text(text, encoding="utf-8")
        return tf.AutoTokenizer.from_pretrained(folder)


def _bytes(**options):
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return _bpe(splitter, initial_alphabet=splitter.alphabet(), **options)


def _wordpiece(lower):
    """The trainer numbers `##a` and its like at random, and breaks ties by those numbers.

    Naming them beforehand gives every process the same vocabulary.
    """
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    normalizer = normalizers.BertNormalizer(lowercase=lower)
    letters = re.findall(r"(?<=\w)\w", normalizer.normalize_str(" ".join(ENGLISH)))
    named = special + [f"##{letter}" for letter in sorted(set(letters))]
    trainer = trainers.WordPieceTrainer(special_tokens=named, show_progress=False)
    found = _trained(models.WordPiece(), pre_tokenizers.BertPreTokenizer(), trainer, normalizer)
    return opened("BertTokenizer", found["vocab"], do_lower_case=lower)


def _unigram():
    words = {f"▁{word.strip('.,!')}" for line in ENGLISH for word in line.split()}
    pieces = [*SPECIAL, *sorted(words | {"▁", *"".join(ENGLISH).replace(" ", "")})]
    inner = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    inner.normalizer = normalizers.Sequence([normalizers.Nmt(), normalizers.NFKC()])
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="<unk>")


def _t5():
    """Its scores differ, it lacks umlauts, and added tokens follow its model's own."""
    splitter = pre_tokenizers.Metaspace()
    words = [word for line in ENGLISH for word, _ in splitter.pre_tokenize_str(line)]
    counts = Counter(w[at : at + n] for w in words for n in (1, 2, 3) for at in range(len(w)))
    rng = random.Random(0)
    scored = [(piece, math.log(times / 999) - rng.random()) for piece, times in counts.items()]
    inner = Tokenizer(models.Unigram([("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *scored], 2))
    inner.normalizer = normalizers.Nmt()  # a line break is a space, as it is to the real one
    inner.pre_tokenizer, inner.decoder = splitter, decoders.Metaspace()
    with tempfile.TemporaryDirectory() as folder:
        inner.save(f"{folder}/tokenizer.json")
        return tf.T5TokenizerFast.from_pretrained(folder, extra_ids=2)


def _llama():
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    found = _bpe(pre_tokenizers.Metaspace(), special_tokens=SPECIAL + fallback)
    inner = Tokenizer(models.BPE(**found, fuse_unk=True, byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    with tempfile.TemporaryDirectory() as folder:
        inner.save(f"{folder}/tokenizer.json")
        return tf.LlamaTokenizerFast.from_pretrained(folder, legacy=False)


def _metaspace():
    """Without byte fallback, so that a foreign character is unknown."""
    splitter = pre_tokenizers.Metaspace()
    found = _bpe(splitter, special_tokens=SPECIAL)
    inner = Tokenizer(models.BPE(**found, unk_token="<unk>", fuse_unk=True))
    inner.pre_tokenizer, inner.decoder = splitter, decoders.Metaspace()
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="<unk>")


def _clip():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    return opened("CLIPTokenizer", vocabulary, model_max_length=32)


KINDS = {
    "gpt2": lambda: opened("GPT2Tokenizer", **_bytes(special_tokens=["<|endoftext|>"])),
    "qwen": lambda: opened(
        "Qwen2Tokenizer", **_bytes()
    ),  # its special token follows the BPE model's
    "llama": _llama,
    "metaspace": _metaspace,
    "clip": _clip,
    "cased": lambda: _wordpiece(False),
    "uncased": lambda: _wordpiece(True),
    "unigram": _unigram,
    "t5": _t5,
    "python": tf.ByT5Tokenizer,
}


@functools.cache
def _stock(kind):
    tokenizer = KINDS[kind]()
    config = tf.LlamaConfig(**DECODER, vocab_size=len(tokenizer), tie_word_embeddings=False)
    return tf.LlamaForCausalLM(config).eval(), tokenizer


def pair(kind):
    """A stock model and its tokenizer."""
    return copy.deepcopy(_stock(kind))


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def reopened(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return tf.AutoTokenizer.from_pretrained(folder)
