"""The command `slicenn trim`. The truth is the stock model."""

import re

import peft
import pytest
import torch
import transformers as tf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling
from torch.testing import assert_close

from slicenn import hf
from tests.hf.checkpoints import editing, files_in
from tests.hf.commands.test_command import run
from tests.hf.models import COMMON, WORDS, outputs, tiny, train
from tests.hf.vocabulary.test_trim_selection import CODE, LANGUAGES, multilingual
from tests.hf.vocabulary.test_trimming import llama, sentence_encoder, words

# Each line has a word of its own, which is cut if the line is held out.
RARE_WORDS = [f"w16 w{number}" for number in range(20, WORDS)]


def written(file, lines):
    file.write_text("\n".join(lines), encoding="utf-8")
    return file


def trim(*arguments):
    result = run("trim", *arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def row(output, label):
    """The cells after `label`, in the table's first row that has it."""
    return re.search(f"{label}  (.*)", output)[1].split()


def assert_same_logits(folder, model, stock, text, auto_class=tf.AutoModelForCausalLM):
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    kept = stock.convert_tokens_to_ids(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    assert len(kept) < len(stock)
    logits = outputs(auto_class.from_pretrained(folder), tokenizer.encode(text))
    assert_close(logits, outputs(model, stock.encode(text))[:, kept])


@pytest.fixture
def text(base, tmp_path):
    tiny("bert").save_pretrained(base)
    words().save_pretrained(base)
    return written(tmp_path / "text.txt", RARE_WORDS)


@pytest.fixture
def decoder(tmp_path):
    tokenizer = multilingual("bytes")
    llama(tokenizer).save_pretrained(tmp_path / "decoder")
    tokenizer.save_pretrained(tmp_path / "decoder")
    return tmp_path / "decoder"


def test_it_writes_a_stock_folder_with_the_head_and_the_other_files(base, text, folder):
    for name in ("LICENSE", "preprocessor_config.json"):
        (base / name).write_text("{}")
    table = written(text.with_name("text.csv"), ["\ufeffid,text", "w30,w21 w47", "", "w31,w47"])
    output = trim(base, table, "--column", "text", "--min-count", 2, "--out", folder)
    assert row(output, "Tokens") == ["50", "16"]
    assert_same_logits(folder, tiny("bert"), words(), "w47", tf.AutoModelForMaskedLM)
    assert (folder / "LICENSE").is_file() and (folder / "preprocessor_config.json").is_file()


def test_a_pooler_that_the_class_does_not_load_comes_along(base, text, folder):
    tf.BertForPreTraining(tf.BertConfig(**COMMON, vocab_size=WORDS)).save_pretrained(base)
    with editing(base / "config.json") as config:
        config["architectures"] = ["BertForMaskedLM"]  # as bert-base-uncased has it
    trim(base, text, "--size", 20, "--out", folder)
    pooled = []
    for name in (base, folder):
        inputs = tf.AutoTokenizer.from_pretrained(name)("w16", return_tensors="pt")
        pooled.append(tf.AutoModel.from_pretrained(name)(inputs.input_ids).pooler_output)
    assert_close(*pooled)


def test_by_default_the_languages_of_the_text_and_of_keep_split_as_before(decoder, folder):
    german, russian = (written(decoder.with_name(n), LANGUAGES[n][:1]) for n in list(LANGUAGES)[:2])
    trim(decoder, german, "--keep", russian, "--out", folder, "--dtype", "bfloat16")
    stock, tokenizer = multilingual("bytes"), tf.AutoTokenizer.from_pretrained(folder)
    same = [n for n, (_, t) in LANGUAGES.items() if tokenizer.tokenize(t) == stock.tokenize(t)]
    assert same == ["German", "Russian"]
    assert tf.AutoModel.from_pretrained(folder, dtype="auto").dtype == torch.bfloat16


@pytest.mark.parametrize("options", [["--min-count", 1], ["--min-count", 99, "--keep", "f.py"]])
def test_a_source_file_splits_as_before_with_its_blank_lines_and_indents(
    options, decoder, folder, monkeypatch
):
    monkeypatch.chdir(decoder.parent)
    trim(decoder, written(decoder.with_name("f.py"), [CODE]), *options, "--out", folder)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.tokenize(CODE) == multilingual("bytes").tokenize(CODE)


def test_it_points_to_size_if_scripts_cut_little(base, text, folder):
    output = trim(base, text, "--out", folder)
    assert "--size" in output and "Nothing got clearly worse" in output


def test_held_out_lines_keep_their_tokens_but_are_measured_without_them(base, text, folder):
    output = trim(base, text, "--min-count", 1, "--out", folder)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    assert [tokenizer.tokenize(line) for line in RARE_WORDS] == list(map(str.split, RARE_WORDS))
    before, after = map(float, row(output, "Tokens per word")[:2])
    assert before == 1 and after >= 1.5  # a line's own word takes two tokens or three
    assert "It got worse on your text" in output


def test_a_dry_run_needs_no_weights_and_foretells_the_folder(base, text, folder):
    keep = written(text.with_name("keep.txt"), ["w17"])
    (base / "model.safetensors").rename(weights := text.with_name("weights"))
    plan = trim(base, text, "--keep", keep, "--dry-run", "--size", 30)
    assert row(plan, "by default")[::2] == ["50", "0.0%"]
    assert row(plan, "--size 16")[2:4] == ["100.0%", "w16"]
    assert (
        "The least is 16."
        in run("trim", base, text, "--keep", keep, "--dry-run", "--size", 9).output
    )
    weights.rename(base / "model.safetensors")
    output = trim(base, text, "--keep", keep, "--min-count", 1, "--out", folder)
    tokens, megabytes, changed, *removed = row(plan, "--min-count 1")
    assert (tokens, changed) == (row(output, "Tokens")[1], "100.0%")
    assert (
        set(removed)
        == words().get_vocab().keys() - tf.AutoTokenizer.from_pretrained(folder).vocab.keys()
    )
    model = tf.AutoModelForMaskedLM.from_pretrained(folder)
    assert float(megabytes) == pytest.approx(model.num_parameters() * 4e-6, rel=0.01)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_it_takes_a_saved_folder(has_adapter, base, text, folder, tmp_path):
    tiny("llama").save_pretrained(base)  # its head is tied
    model, tokenizer = tf.AutoModelForCausalLM.from_pretrained(base), words()
    ids = hf.add_tokens(model, tokenizer, ["<new>"])
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"]))
    train(model, [16, *ids, 20])
    hf.save(model, tokenizer, saved := tmp_path / "extended")
    assert row(trim(saved, text, "--dry-run"), "untrimmed")[0] == "51"
    trim(saved, text, "--min-count", 1, "--out", folder)
    assert_same_logits(folder, model, tokenizer, "w16 <new> w20")


def test_a_sentence_encoder_keeps_its_modules_and_prompts(base, text, folder, tmp_path):
    modules = [sentence_encoder(base)[0], Pooling(16, "cls"), Dense(16, 4)]
    stock = SentenceTransformer(modules=modules, device="cpu", prompts={"query": "w18 "})
    stock.save(str(tmp_path / "encoder"), create_model_card=False)
    output = trim(tmp_path / "encoder", text, "--min-count", 1, "--out", folder)
    assert "Cosine with the old embedding" in output
    trimmed = SentenceTransformer(str(folder), device="cpu")
    assert len(trimmed.tokenizer) < WORDS
    assert_close(*(model.encode(RARE_WORDS, prompt_name="query") for model in (trimmed, stock)))


def test_a_reranker_scores_as_before(base, text, folder):
    config = tf.BertConfig(**COMMON, vocab_size=WORDS, num_labels=1)
    (stock := tf.BertForSequenceClassification(config).eval()).save_pretrained(base)
    assert "Answers unchanged" in trim(base, text, "--min-count", 1, "--out", folder)
    ids = tf.AutoTokenizer.from_pretrained(folder).encode("w47 w21")
    model = tf.AutoModelForSequenceClassification.from_pretrained(folder)
    assert ids != [47, 21]
    assert_close(outputs(model, ids), outputs(stock, [47, 21]))


def test_a_model_that_is_too_large_for_the_device_takes_the_cpu(base, text, folder, monkeypatch):
    def load(name, device_map=None, load=tf.BertForMaskedLM.from_pretrained, **options):
        if device_map:
            raise torch.OutOfMemoryError("out of memory")
        return load(name, **options)

    monkeypatch.setattr("slicenn._cli.opening._usable_device", lambda d: torch.device(d or "cuda"))
    monkeypatch.setattr(tf.BertForMaskedLM, "from_pretrained", load)
    assert "out of memory" in run("trim", base, text, "--out", folder, "--device", "cuda").output
    assert row(trim(base, text, "--size", 20, "--out", folder), "Tokens") == ["50", "20"]


def test_a_refusal_comes_before_the_weights_and_leaves_all_as_it_was(base, text, folder):
    (base / "model.safetensors").unlink()
    before = files_in(base)
    for arguments, message in [
        ([], "Missing option '--out'"),
        (["--out", base, "--force"], "Name another folder"),
        (["--out", text.parent], "pass --force"),
        (["--out", folder, "--size", 14], "The least is 15."),
        (["--out", folder, "--keep", "missing.txt"], "no such file"),
    ]:
        result = run("trim", base, text, *arguments)
        assert result.exit_code != 0 and message in result.output
    assert files_in(base) == before and not folder.exists()


def test_an_interruption_leaves_no_folder_and_the_same_command_then_works(
    base, text, folder, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    (base / "LICENSE").write_text("It is copied too.")
    monkeypatch.setattr("shutil.copyfile", interrupt)
    result = run("trim", base, text, "--out", folder)
    assert "Aborted" in result.output and not folder.exists()
    monkeypatch.undo()
    trim(base, text, "--out", folder)
    assert (folder / "LICENSE").is_file()
