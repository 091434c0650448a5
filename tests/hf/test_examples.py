"""The token examples, on a tiny GPT-2 with the real tokenizer."""

import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from slicenn import hf
from tests.hf.vocabularies import ENGLISH, GERMAN, pair

EXAMPLES = Path(__file__).parent.parent.parent / "examples"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=8, n_layer=1, n_head=1)).save_pretrained(folder)
    tf.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(folder)
    return folder


def run(name, model, output):
    main = runpy.run_path(str(EXAMPLES / name))["main"]
    main(["--model", str(model), "--steps", "4", "--output", str(output)])


def test_staged_vocabulary(model, tmp_path, capsys):
    run("staged_vocabulary.py", model, tmp_path)
    losses = re.findall(r"loss (\S+) -> (\S+),", capsys.readouterr().out)
    assert [float(after) < float(before) for before, after in losses] == [True, True]
    files = [load_file(tmp_path / f"stage{number}.safetensors") for number in (1, 2)]
    assert [{key.split(":")[1] for key in file} for file in files] == [{"new"}, {"new", "rest"}]


def test_tokens_with_lora(model, tmp_path, capsys):
    run("tokens_with_lora.py", model, tmp_path)
    assert "Word: boat<plural> -> " in capsys.readouterr().out
    (rows,) = load_file(tmp_path / "regions.safetensors").values()
    assert not torch.equal(rows[0], rows[1])  # both started as the mean row
    assert all("lora_" in key for key in load_file(tmp_path / "adapter_model.safetensors"))


def test_new_language(tmp_path, capsys):
    for each in pair("gpt2"):
        each.save_pretrained(tmp_path)
    for name, lines in {"de.txt": GERMAN, "en.txt": ENGLISH}.items():
        text = "\n".join(f"{line} {number}" for line in lines for number in range(5))
        (tmp_path / name).write_text(text, encoding="utf-8")
    main = runpy.run_path(str(EXAMPLES / "new_language.py"))["main"]
    options = ["--model", tmp_path, "--tokens", 20, "--steps", 4, "--save", tmp_path / "out"]
    main(list(map(str, [tmp_path / "de.txt", "--keep", tmp_path / "en.txt", *options])))
    (before, after), _ = re.findall(r"(\d+) -> (\d+) tokens", capsys.readouterr().out)
    assert int(after) < int(before)
    assert len(hf.load_tokens(*pair("gpt2"), tmp_path / "out")) == 20
    (tmp_path / "de.txt").write_text("")
    with pytest.raises(SystemExit):
        main([str(tmp_path / "de.txt")])
    assert "ten different lines" in capsys.readouterr().err
