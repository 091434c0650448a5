"""The kinds of MODEL that the commands open."""

import json
import os
import re

import pytest
import transformers as tf

from slicenn import SliceError, hf
from tests.hf.commands.test_command import run
from tests.hf.commands.test_extend_command import extend, files  # noqa: F401
from tests.hf.vocabularies import GERMAN, pair

CODE = """
import pathlib
import transformers

pathlib.Path("it-ran").touch()

class Own(transformers.LlamaForCausalLM):
    pass
"""


def test_a_model_s_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "base/own.py").write_text(CODE)
    config = json.loads((tmp_path / "base/config.json").read_text())
    config |= {"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": "own.Own"}}
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    run("trim", "base", "de.txt", "--dry-run")
    run("extend", "base", "de.txt", "--dry-run")
    refused = extend("base", "de.txt")
    assert not os.path.exists("it-ran")
    assert refused.exit_code == 1 and "--trust-remote-code" in refused.stderr
    result = extend("base", "de.txt", "--trust-remote-code")
    assert result.exit_code == 0, result.output
    assert type(hf.load("out", trust_remote_code=True)[0]).__name__ == "Own"
    trimming = ["trim", "base", "de.txt", "--min-count", 1, "--out", "small"]
    assert "--trust-remote-code" in run(*trimming).stderr
    assert run(*trimming, "--trust-remote-code").exit_code == 0
    small = tf.AutoModelForCausalLM.from_pretrained("small", trust_remote_code=True)
    assert type(small).__name__ == "Own"


def test_a_dry_run_looks_for_a_saved_folder_s_base_where_it_was():
    os.renames("base", "repository/inner")
    model = tf.AutoModelForCausalLM.from_pretrained("repository", subfolder="inner")
    hf.add_tokens(model, tokenizer := pair("gpt2")[1], ["<a>"])
    hf.save(model, tokenizer, "saved", subfolder="inner")
    result = run("trim", "saved", "de.txt", "--dry-run")
    assert re.search(rf"untrimmed +{len(tokenizer)}", result.stdout), result.output


class MistralCommonBackend(tf.ByT5Tokenizer):
    """Stands in for that tokenizer, since installing mistral-common would change other tests."""


def test_a_mistral_gets_the_tokenizer_that_can_change(monkeypatch):
    def as_with_mistral_common(name, mistral_format=True, **options):
        return MistralCommonBackend() if mistral_format else stock(name, **options)

    stock = tf.AutoTokenizer.from_pretrained
    monkeypatch.setattr(tf.AutoTokenizer, "from_pretrained", as_with_mistral_common)
    assert extend("base", "de.txt").exit_code == 0
    assert run("trim", "base", "de.txt", "--out", "small").exit_code == 0
    model, tokenizer = pair("python")[0], MistralCommonBackend()
    for verb in (hf.add_tokens, hf.trim_vocabulary, lambda *a: hf.extend_vocabulary(*a, 5)):
        with pytest.raises(SliceError, match="mistral_format=False"):
            verb(model, tokenizer, GERMAN)
