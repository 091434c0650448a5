"""The command `slicenn extend`."""

import itertools
import json
import math
import os
import re
import signal
import unicodedata

import pytest
import torch
import transformers as tf

from slicenn import hf
from slicenn._cli.held_out import HeldOut
from tests.hf.commands.test_command import run
from tests.hf.models import COMMON
from tests.hf.vocabularies import ENGLISH, GERMAN, encode, pair


def lines_from(sentences, count):
    words = sorted(set(" ".join(sentences).split()))
    triples = itertools.islice(itertools.permutations(words, 3), 0, None, 37)
    return [" ".join(triple) for triple in itertools.islice(triples, count)]


LINES, KEPT = lines_from(GERMAN, 100), lines_from(ENGLISH, 30)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for each in pair("gpt2"):
        each.save_pretrained("base")
    records = (json.dumps({"text": line}) for line in LINES * 2)
    (tmp_path / "de.jsonl").write_text("\n".join(records))
    (tmp_path / "de.txt").write_text("\n".join(LINES), encoding="utf-8")
    (tmp_path / "en.txt").write_text("\n".join(KEPT))


def extend(*arguments):
    return run("extend", "--tokens", 20, "--steps", 2, "--out", "out", *arguments)


def test_it_saves_a_trained_model_and_prints_its_scores_on_unseen_lines(monkeypatch):
    seen, train_tokens = {}, hf.train_tokens

    def watched(model, tokenizer, texts, *, keep, steps):
        seen.update(texts=list(texts), keep=list(keep), start=model.lm_head.weight.clone())
        train_tokens(model, tokenizer, seen["texts"], keep=seen["keep"], steps=steps)

    monkeypatch.setattr(hf, "train_tokens", watched)
    result = extend("base", "de.jsonl", "de.txt", "--keep", "en.txt", "--column", "text")
    assert result.exit_code == 0, result.output
    stock, saved = pair("gpt2"), hf.load("out")
    assert len(saved[1]) == len(stock[1]) + 20
    assert (saved[0].lm_head.weight != seen["start"]).any(1).sum() == 20
    for source, lines, trained in (("TEXT", LINES, seen["texts"]), ("--keep", KEPT, seen["keep"])):
        unseen = sorted(set(lines) - set(trained))
        assert len(unseen) == len(lines) // 10
        row = rf"{len(unseen)} of {source} +{{}} +(\S+) +(\S+)"
        printed = re.search(row.format("Tokens per word"), result.stdout).groups()
        for figure, (_, tokenizer) in zip(printed, (stock, saved), strict=True):
            tokens = sum(len(encode(tokenizer, line)) for line in unseen)
            assert float(figure) == pytest.approx(tokens / (3 * len(unseen)), abs=1e-3)
        # A random model gives every token about the same probability.
        bits = float(re.search(row.format("Bits per byte"), result.stdout)[2])
        uniform = tokens * math.log2(len(tokenizer)) / len("".join(unseen).encode())
        assert bits == pytest.approx(uniform, rel=0.15)


def test_an_encoder_keeps_its_head_and_has_no_bits_per_byte():
    tokenizer = pair("cased")[1]
    config = tf.BertConfig(**COMMON, vocab_size=len(tokenizer), num_labels=3)
    model = tf.BertForSequenceClassification(config).bfloat16()
    for each in (model, tokenizer):
        each.save_pretrained("bert")
    result = extend("bert", "de.txt")
    assert result.exit_code == 0, result.output
    assert "Unknown tokens per word" in result.stdout and "Bits" not in result.stdout
    assert torch.equal(hf.load("out")[0].classifier.weight.float(), model.classifier.weight.float())


def test_held_out_lines_do_not_depend_on_order_or_spelling():
    lines = [f"Zeile {number} für dich" for number in range(5_000)]
    held = HeldOut(lines)
    assert len(held.lines) == 200
    assert held.lines == HeldOut(lines[::-1] * 2).lines
    assert {line for line in lines if line in held} == set(held.lines)
    assert unicodedata.normalize("NFD", f" {held.lines[0]}\t") in held


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["base", "de.txt", "--keep", "late.txt"], "late.txt: line 2 is not UTF-8"),
        (["base", "de.txt", "empty.txt"], "empty.txt: it holds no text"),
        (["base", "known.txt"], "no token that the tokenizer lacks"),
        (["base", "de.txt", "--out", "de.txt/out"], "cannot write there"),
        (["base", "de.txt", "--out", "base"], "it has files"),
        (["base", "de.txt", "--out", "base", "--force"], "is the model's base"),
        (["./nowhere", "de.txt"], "no such folder"),
        ([".", "de.txt"], "cannot load it"),
    ],
)
def test_faults_show_before_any_training(arguments, message, tmp_path, monkeypatch):
    (tmp_path / "late.txt").write_bytes("gut\nschön".encode("latin-1"))
    (tmp_path / "empty.txt").touch()
    (tmp_path / "known.txt").write_text("\n".join(ENGLISH))
    monkeypatch.setattr(hf, "train_tokens", lambda *_, **__: pytest.fail("it trained"))
    before, result = sorted(tmp_path.rglob("*")), extend(*arguments)
    assert result.exit_code == 1
    assert message in result.stderr and result.stderr.count("\n") == 1
    assert sorted(tmp_path.rglob("*")) == before


def test_an_interrupted_save_leaves_nothing(monkeypatch):
    def interrupt(tokenizer, folder, **options):
        assert os.path.isdir("out")
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(tf.PreTrainedTokenizerBase, "save_pretrained", interrupt)
    result = extend("base", "de.txt")
    assert result.exit_code == 1 and "Aborted" in result.stderr
    assert not os.path.exists("out")
