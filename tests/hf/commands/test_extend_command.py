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
from click.testing import CliRunner
from safetensors.torch import load_file
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import hf
from slicenn._cli import main
from slicenn._cli.held_out import HeldOut
from slicenn._core import progress
from slicenn.hf._evaluation.evidence import Baseline
from slicenn.hf._teaching import loop
from tests.hf.commands.test_command import run
from tests.hf.models import COMMON
from tests.hf.vocabularies import ENGLISH, GERMAN, encode, pair


def lines_from(sentences, count):
    words = sorted(set(" ".join(sentences).split()))
    triples = itertools.islice(itertools.permutations(words, 3), 0, None, 37)
    return [" ".join(triple) for triple in itertools.islice(triples, count)]


LINES, KEPT = lines_from(GERMAN, 100), lines_from(ENGLISH, 30)
TRANSLATIONS = dict(zip(LINES, lines_from(ENGLISH, 100), strict=True))
PAIRS = "pairs.tsv", "--column", "de", "--translations", "en"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for each in pair("gpt2"):
        each.save_pretrained("base")
    records = (json.dumps({"text": line}) for line in LINES * 2)
    (tmp_path / "de.jsonl").write_text("\n".join(records))
    (tmp_path / "de.txt").write_text("\n".join(LINES), encoding="utf-8")
    (tmp_path / "en.txt").write_text("\n".join(KEPT))
    rows = map("\t".join, [("de", "en"), *TRANSLATIONS.items()])
    (tmp_path / "pairs.tsv").write_text("\n".join(rows), encoding="utf-8")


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
    planned = run("extend", "first", "de.txt", "--dry-run").stdout
    assert re.search(r"Tokens per word +(\S+)", result.stdout)[1] in planned.splitlines()[2]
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
    narrow = CliRunner("cp1251").invoke(main, ["extend", "base", "de.txt", "--dry-run"])
    assert narrow.exit_code == 0
    assert sorted(tmp_path.rglob("*")) == files
    assert "Give --tokens" in run("extend", "base", "de.txt", "--out", "x").stderr


@pytest.mark.filterwarnings("default:the texts give only")
def test_a_log_file_gets_progress_and_one_line_for_a_warning(monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    log = extend("base", "de.txt", "--tokens", 10**9).stderr
    assert re.search(r"^Counting words: 90", log, re.MULTILINE) and "\r" not in log
    assert re.search(r"^Training tokens: +100%", log, re.MULTILINE)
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
        (["base", "de.txt", "--translations", "en"], "plain text has no columns"),
        (["base", "pairs.tsv", "--column", "de", "--translations", "fr"], "Name one of 'de', 'en'"),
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


def speech_model(size):
    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 0}
    return tf.WhisperForConditionalGeneration(tf.WhisperConfig(vocab_size=size, **sizes))


def ocr_model(size):
    decoder = tf.TrOCRConfig(vocab_size=size, d_model=16, decoder_layers=1, decoder_ffn_dim=8)
    config = tf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        tf.ViTConfig(**COMMON), decoder
    )
    return tf.VisionEncoderDecoderModel(config)


@pytest.mark.parametrize(
    ("build", "arguments", "message"),
    [
        (speech_model, ["de.txt"], "a text alone"),
        (ocr_model, ["de.txt"], "a text alone"),
        (lambda _: pair("gpt2")[0], PAIRS, "are for sentence encoders"),
    ],
)
def test_a_model_is_refused_before_tokens_are_learned(build, arguments, message, monkeypatch):
    build(len(pair("gpt2")[1])).save_pretrained("base")
    monkeypatch.setattr(hf, "extend_vocabulary", lambda *_, **__: pytest.fail("it learned"))
    result = extend("base", *arguments)
    assert result.exit_code == 1 and message in result.stderr and not os.path.exists("out")


def sentence_encoder():
    from sentence_transformers import SentenceTransformer

    tokenizer = pair("cased")[1]
    config = tf.BertConfig(**COMMON, vocab_size=len(tokenizer), initializer_range=0.5)
    for part in (tf.BertModel(config), tokenizer):
        part.save_pretrained("bert")
    encoder = SentenceTransformer("bert", device="cpu")
    encoder.save("encoder")
    return encoder


def test_an_encoder_learns_from_translations_and_searches_its_old_index():
    stock = sentence_encoder()
    result = extend("encoder", *PAIRS, "--tokens", 60, "--steps", 30)
    assert result.exit_code == 0, result.output
    trained, held = hf.load("out")[0], HeldOut(LINES).lines
    index = stock.encode([TRANSLATIONS[line] for line in held])
    before, after = (stock.similarity(model.encode(held), index) for model in (stock, trained))
    assert after.diagonal().mean() > before.diagonal().mean()
    shares = [(s.argmax(1) == torch.arange(len(held))).float().mean() for s in (before, after)]
    assert re.search("Finds its translation +{:.3f} +{:.3f}".format(*shares), result.stdout)
    assert re.search("of what it knew +Cosine with the old embedding", result.stdout)


@pytest.mark.filterwarnings("default::UserWarning")
def test_an_unknown_script_without_translations_is_warned_of(tmp_path):
    sentence_encoder()
    lines = lines_from(["ఇది ఒక పుస్తకం నాకు నీళ్లు కావాలి వాన పడుతోంది ఇల్లు చెట్టు"], 20)
    (tmp_path / "te.txt").write_text("\n".join(lines), encoding="utf-8")
    planned = extend("encoder", "te.txt", "--dry-run").stdout
    assert re.search(r"0.0% +1.000", planned) and not re.search(r"-\d", planned)
    result = extend("encoder", "te.txt")
    assert re.search("^Warning: .*translations", result.stderr, re.MULTILINE)
    assert "does not show that the new one understands it" in " ".join(result.stdout.split())


def rows_in(folder):
    return load_file(f"{folder}/regions.safetensors")


def test_the_options_for_memory_take_effect_and_only_the_seed_changes_the_rows(monkeypatch):
    forward, passes = tf.models.llama.modeling_llama.LlamaMLP.forward, []

    def counted(layer, states):
        passes.extend([states.shape[:2].numel()] if states.requires_grad else [])
        return forward(layer, states)

    def train(*flags):
        passes.clear()
        result = extend("base", "de.txt", "--force", *flags)
        assert result.exit_code == 0, result.output
        return {key: rows.clone() for key, rows in rows_in("out").items()}, list(passes)

    monkeypatch.setattr(tf.models.llama.modeling_llama.LlamaMLP, "forward", counted)
    rows, plain = train()
    in_parts, smaller = train("--batch-tokens", 80)
    checkpointed, repeated = train("--gradient-checkpointing")
    assert max(smaller) < max(plain) / 2 and len(repeated) == 2 * len(plain)
    assert_close([in_parts, checkpointed], [rows, rows], atol=1e-4, rtol=0)
    assert not any(map(torch.equal, train("--seed", 1)[0].values(), rows.values()))


def test_a_base_in_4_bits_trains_and_is_opened_so_again():
    config = tf.AutoConfig.from_pretrained("base", hidden_size=64, intermediate_size=64)
    tf.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    result = extend("base", "de.txt", "--load-in-4bit", "--device", "auto")
    assert result.exit_code == 0, result.output
    assert type(hf.load("out")[0].model.layers[0].mlp.up_proj).__name__ == "Linear4bit"


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_the_same_command_resumes_a_run_and_ends_with_the_same_rows(stop, monkeypatch):
    command, step, steps = ("base", "de.txt", "--steps", 6), loop.Muon.step, []

    def counted(optimizer):
        steps.append(optimizer)
        if len(steps) == fatal:
            os.kill(os.getpid(), stop)
        step(optimizer)

    monkeypatch.setattr(loop.Muon, "step", counted)
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    fatal = None
    assert extend(*command, "--out", "whole").exit_code == 0
    total, fatal = len(steps), len(steps) * 3 // 2 + 1
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            os._exit(int("same command resumes" in extend(*command).stderr))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (1 if stop == 15 else -9)
    fatal = None
    assert "other options" in extend(*command, "--seed", 1).stderr
    assert extend(*command).exit_code == 0
    assert len(steps) == total * 3 // 2
    assert_close(rows_in("out"), rows_in("whole"), rtol=0, atol=0)
    assert sorted(os.listdir("out")) == sorted(os.listdir("whole"))
    assert "it has files" in extend(*command).stderr


def test_a_run_that_fails_at_its_end_keeps_its_training(monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Baseline, "compare", run_out)
        assert "lower --batch-tokens" in extend("base", "de.txt").stderr
    monkeypatch.setattr(loop.Muon, "step", lambda _: pytest.fail("it trained again"))
    assert "Bits per byte" in extend("base", "de.txt", "--batch-tokens", 32).stdout
