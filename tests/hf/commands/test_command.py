"""The command `slicenn`."""

import json
import logging
import re
import subprocess
import sys

import pytest
import torch
import transformers as tf
from click.testing import CliRunner

import slicenn.torch as snn
from slicenn import hf
from slicenn._cli import main
from tests.hf.checkpoints import editing, files_in, from_base, trained_from
from tests.hf.models import WORDS
from tests.hf.published import stored_tensors
from tests.hf.vocabularies import pair


@pytest.fixture
def saved(base, folder):
    hf.save(*trained_from(base), folder)
    return folder


def run(*arguments):
    try:
        return CliRunner().invoke(main, list(map(str, arguments)))
    finally:
        logging.disable(logging.NOTSET)


def difference(result):
    assert result.exit_code == 0, result.output
    return float(re.search(r"Largest difference in \w+: (\S+)", result.stdout)[1])


def test_help_and_inspect_import_no_framework(saved):
    for arguments in (["--help"], ["export", "--help"], ["inspect", saved]):
        command = [sys.executable, "-X", "importtime", "-m", "slicenn", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert "click" in imported
        assert not imported & {"torch", "mlx", "transformers", "peft"}


def test_inspect_counts_what_a_folder_or_a_file_holds(base, folder):
    model, tokenizer = trained_from(base)
    snn.freeze(model, "chosen")
    hf.save(model, tokenizer, folder)
    chosen = snn.leaves(model, "chosen").values()
    values = sum(leaf.numel() for leaf in chosen)
    for source, name in ((folder, str(base)), (folder / "regions.safetensors", None)):
        found = json.loads(run("inspect", source, "--json").stdout)
        assert found["base"]["name"] == name
        assert found["tokens"] == {"<a>": WORDS, "<b>": WORDS + 1, "<c>": WORDS + 2}
        assert found["regions"] == {
            "new": {"weights": 1, "values": 48, "trainable": 48, "dtypes": ["F32"]},
            "chosen": {"weights": len(chosen), "values": values, "trainable": 0, "dtypes": ["F32"]},
        }
        size = (folder / "regions.safetensors").stat().st_size
        assert found["files"]["regions.safetensors"] == size
    text = run("inspect", folder).stdout
    assert str(base) in text and "'<a>'" in text and re.search(r"new +1 +48 +48", text)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_learned_tokens_are_shown_as_their_text(kind, folder):
    model, tokenizer = pair(kind)
    hf.add_tokens(model, tokenizer, ["<Ä>"], name="added")
    ids = hf.extend_vocabulary(model, tokenizer, ["то то то"], 3, for_gguf=False)
    hf.save(model, tokenizer, folder)
    assert "то" in map(str.strip, map(tokenizer.decode, ids))
    for source in (folder, folder / "regions.safetensors"):
        shown = run("inspect", source).stdout
        assert re.search("' ?то ?'", shown) and "'<Ä>'" in shown and "Ð" not in shown
    assert "то" in (folder / "README.md").read_text(encoding="utf-8")


def test_a_folder_s_text_cannot_steer_the_terminal(base, folder):
    model, tokenizer = from_base(base)
    hf.add_tokens(model, tokenizer, ["\x1b[2J"])
    hf.save(model, tokenizer, folder)
    with editing(folder / "slicenn.json") as body:
        body["base"]["name"] = "\x1b]0;title\x07\nname"
    for arguments in (["inspect", folder], ["export", folder, folder / "out"]):
        output = CliRunner().invoke(main, list(map(str, arguments)), color=True).output
        assert "\\x1b" in output and "\x1b" not in output and "\x07" not in output
    logging.disable(logging.NOTSET)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")  # PEFT's, of tied tables
@pytest.mark.parametrize("flags", [[], ["--peft"]], ids=["merged", "peft"])
def test_export_compares_the_result_with_the_trained_model(flags, saved, tmp_path):
    assert difference(run("export", saved, tmp_path / "out", *flags)) < 1e-5
    assert (tmp_path / "out" / "adapter_config.json").exists() == bool(flags)


def test_a_wrong_export_fails_and_leaves_what_was_there(saved, tmp_path, monkeypatch):
    difference(run("export", saved, tmp_path / "old"))
    export, before = hf.export_merged, files_in(tmp_path)

    def export_other_rows(model, *arguments, **options):
        snn.leaf(model, "new").data[1] *= 2
        export(model, *arguments, **options)

    monkeypatch.setattr(hf, "export_merged", export_other_rows)
    for name in ("old", "new"):
        result = run("export", saved, tmp_path / name, "--force")
        assert result.exit_code == 1 and "differs from the trained model" in result.stderr
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    ("flags", "dtype"), [([], "bfloat16"), (["--dtype", "float32"], "float32")]
)
def test_export_keeps_the_checkpoint_s_dtype(flags, dtype, base, folder, tmp_path):
    from_base(base)[0].to(torch.bfloat16).save_pretrained(base)
    hf.save(*trained_from(base, dtype=torch.float32), folder)
    assert (difference(run("export", folder, tmp_path / "out", *flags)) < 1e-5) == bool(flags)
    assert {t.dtype for _, t in stored_tensors(tmp_path / "out").values()} == {
        getattr(torch, dtype)
    }


def test_a_model_whose_images_have_another_size_exports(base, folder, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2}
    vision = sizes | {"image_size": 12, "patch_size": 4}
    tf.CLIPModel(
        tf.CLIPConfig(text_config=sizes | {"vocab_size": 9}, vision_config=vision)
    ).save_pretrained(base)
    model = tf.AutoModel.from_pretrained(base)
    snn.choose(model, "*.fc1", share=0.5)
    hf.save(model, None, folder)
    assert difference(run("export", folder, tmp_path / "out")) < 1e-5


def test_an_image_classifier_exports(base, folder, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = tf.ViTConfig(image_size=8, patch_size=4, num_attention_heads=2, num_labels=3, **sizes)
    tf.ViTForImageClassification(config).save_pretrained(base)
    model = tf.AutoModelForImageClassification.from_pretrained(base)
    snn.choose(model, share=0.5)
    snn.train_only(model, "chosen")
    for leaf in snn.leaves(model, "chosen").values():
        torch.nn.init.normal_(leaf)
    hf.save(model, None, folder)
    assert difference(run("export", folder, tmp_path / "out")) < 1e-5


def test_a_folder_that_has_files_needs_force(saved, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes.txt").write_text("mine")
    result = run("export", saved, tmp_path / "out")
    assert result.exit_code == 1 and "--force" in result.stderr
    assert files_in(tmp_path / "out") == {"notes.txt": b"mine"}
    assert difference(run("export", saved, tmp_path / "out", "--force")) < 1e-5
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"


def test_a_failure_is_one_line(saved, base, tmp_path):
    for arguments, cause in [
        (["inspect", tmp_path / "absent"], "no such folder"),
        (["inspect", tmp_path / "absent.safetensors"], "no such file"),
        (["inspect", base], "holds a whole model"),
        (["inspect", base / "config.json"], "not a safetensors file"),
        (["export", saved, tmp_path / "out", "--base", tmp_path / "absent"], "--base"),
        (["export", saved], "Missing argument 'FOLDER'"),
        (["inspect", saved, "--jsn"], "--json"),
        (["--bogus"], "No such option"),
        (["inspct"], "No such command"),
    ]:
        result = run(*arguments)
        assert result.exit_code != 0 and not result.stdout
        assert len(result.stderr.splitlines()) == 1 and cause in result.stderr
    assert not (tmp_path / "out").exists()
