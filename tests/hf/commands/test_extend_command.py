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
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import hf
from slicenn._cli.held_out import HeldOut
from slicenn._core import progress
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

    def watched(model, tokenizer, texts, *, keep, **options):
        seen.update(texts=list(texts), keep=list(keep), start=model.lm_head.weight.clone())
        train_tokens(model, tokenizer, seen["texts"], keep=seen["keep"], **options)

    monkeypatch.setattr(hf, "train_tokens", watched)
    result = extend("base", "de.jsonl", "de.txt", "--keep", "en.txt", "--column", "text")
    assert result.exit_code == 0, result.output
    stock, saved = pair("gpt2"), hf.load("out")
    assert len(saved[1]) == len(stock[1]) + 20
    assert (saved[0].lm_head.weight != seen["start"]).any(1).sum() == 20
    sets = ("your text", LINES, seen["texts"]), ("what it knew", KEPT, seen["keep"])
    for source, lines, trained in sets:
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


def test_it_says_when_the_model_got_worse_and_what_to_try(monkeypatch):
    def wreck(model, *_, **__):
        torch.nn.init.normal_(snn.leaf(model, "lm_head.weight:new"), std=30)

    monkeypatch.setattr(hf, "train_tokens", wreck)
    said = " ".join(extend("base", "de.txt").stdout.split())
    assert re.search(r"worse on your text \(bits per byte .*Try fewer --tokens", said)
    assert re.search(r"worse on what it knew .*greedy continuations.* as --keep", said)


@pytest.mark.filterwarnings("ignore:the model read .* as unknown tokens")
def test_a_classifier_keeps_its_head_and_its_dtype_and_is_measured_by_its_answers():
    tokenizer = pair("cased")[1]
    config = tf.BertConfig(**COMMON, vocab_size=len(tokenizer), num_labels=3)
    model = tf.BertForSequenceClassification(config).bfloat16()
    for part in (model, tokenizer):
        part.save_pretrained("bert")
    result = extend("bert", "de.txt")
    assert result.exit_code == 0, result.output
    assert "Answers unchanged" in result.stdout and "Bits" not in result.stdout
    assert "What it knew was not measured" in result.stdout
    assert_close(hf.load("out")[0].classifier.weight, model.classifier.weight, rtol=0, atol=0)
    assert extend("bert", "de.txt", "--dtype", "float32", "--force").exit_code == 0
    assert hf.load("out")[0].dtype == torch.float32


def test_a_saved_folder_gets_more_tokens_and_keeps_its_earlier_rows():
    assert extend("base", "de.txt", "--out", "first").exit_code == 0
    result = extend("first", "de.txt")
    assert result.exit_code == 0, result.output
    (first, old), (second, tokenizer) = hf.load("first"), hf.load("out")
    assert len(tokenizer) == len(old) + 20
    assert torch.equal(second.lm_head.weight[: len(old)], first.lm_head.weight[:])
    assert "it is an input" in extend("first", "de.txt", "--out", "first", "--force").stderr


def test_an_input_in_the_output_folder_stays(tmp_path):
    (tmp_path / "project").mkdir()
    text = (tmp_path / "de.txt").rename("project/vocab.txt").read_bytes()
    for _ in range(2):
        assert extend("base", "project/vocab.txt", "--out", "project", "--force").exit_code == 0
        assert (tmp_path / "project/vocab.txt").read_bytes() == text


@pytest.mark.filterwarnings("ignore:the texts give only")
def test_a_dry_run_needs_no_weights_and_predicts_the_real_run(tmp_path):
    real = re.search(r"Tokens per word +(\S+) +(\S+)", extend("base", "de.txt").stdout)
    most = re.search(
        r"Tokens per word +\S+ +(\S+)",
        extend("base", "de.txt", "--tokens", 10**9, "--force").stdout,
    )
    (tmp_path / "base/model.safetensors").unlink()
    files = sorted(tmp_path.rglob("*"))
    planned = run("extend", "base", "de.txt", "--dry-run", "--tokens", 20).stdout
    rows = dict(re.findall(r"^ +(\d+) +(\S+)", planned, re.MULTILINE))
    assert (rows["0"], rows["20"]) == real.groups()
    assert f"at {most[1]} tokens a word" in planned
    assert re.search("'[^']*[äöü][^']*'", planned) and "Ã" not in planned and "Ġ" not in planned
    assert run("extend", "base", "de.txt", "--dry-run").exit_code == 0
    assert sorted(tmp_path.rglob("*")) == files
    assert "Missing option '--tokens'" in run("extend", "base", "de.txt", "--out", "x").stderr


@pytest.mark.filterwarnings("default:the texts give only")
def test_a_log_file_gets_progress_and_one_line_for_a_warning(monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    log = extend("base", "de.txt", "--tokens", 10**9).stderr
    assert re.search(r"^Counting words: 90", log, re.MULTILINE) and "\r" not in log
    assert re.search(r"^Warning: the texts give only \d+ of the 1,000,000,000 .*fewer.$", log, re.M)
    assert ".py" not in log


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
        (["base", "de.txt", "--out", "."], "it has files"),
        (["base", "de.txt", "--out", "base", "--force"], "it is an input"),
        (["base", "de.txt", "--device", "cuda:99"], "PyTorch cannot use it"),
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
    save_pretrained = tf.PreTrainedTokenizerBase.save_pretrained

    def interrupt(tokenizer, folder, **options):
        if os.path.isdir("out"):
            signal.raise_signal(signal.SIGTERM)
        return save_pretrained(tokenizer, folder, **options)

    monkeypatch.setattr(tf.PreTrainedTokenizerBase, "save_pretrained", interrupt)
    result = extend("base", "de.txt")
    assert result.exit_code == 1 and "Aborted" in result.stderr
    assert not os.path.exists("out")
