"""`slicenn gguf`, with stand-ins for llama.cpp's programs. `make serving` runs the real ones."""

import json
import os
import shutil
import sys

import pytest
import sentencepiece
from click.testing import CliRunner

from slicenn import hf
from slicenn._cli import main
from slicenn._core.tokenizer.llama_cpp import SAMPLE
from tests.hf.llama_cpp.sentencepiece_checkpoints import open_checkpoint, write_checkpoint
from tests.hf.vocabularies import ENGLISH, GERMAN, encode, pair

# As the real one does for a BERT, it encodes the sample and marks the start of each word.
REPORTING = f"""
import json, sys, gguf, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
writer = gguf.GGUFWriter()
writer.add_token_list(["_" + t for t in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))])
with open(sys.argv[3], "w") as file:
    json.dump([tokenizer.encode({SAMPLE!a}), tokenizer.encode("der"), writer.tokens], file)
"""
GGUF = "class GGUFWriter:\n    def add_token_list(self, tokens): self.tokens = tokens"
COPYING = "import shutil, sys; shutil.copyfile(sys.argv[1] + '/tokenizer.model', sys.argv[3])"
TOKENIZE = f"""#!{sys.executable}
import sys, sentencepiece
print(sentencepiece.SentencePieceProcessor(sys.argv[2]).encode(sys.stdin.buffer.read()))
"""


@pytest.fixture
def convert(tmp_path, monkeypatch):
    """Runs the command with a converter's source, and with or without `llama-tokenize`."""
    programs, file = tmp_path / "llama.cpp", tmp_path / "out" / "model.gguf"
    (programs / "gguf-py").mkdir(parents=True)
    (programs / "gguf-py" / "gguf.py").write_text(GGUF)
    monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.defpath}")

    def run(model, converter, *options, tokenize=False):
        (programs / "convert_hf_to_gguf.py").write_text(converter)
        if tokenize:
            (programs / "llama-tokenize").write_text(TOKENIZE)
            (programs / "llama-tokenize").chmod(0o755)
        arguments = ["gguf", model, file, "--llama-cpp", programs, *options]
        return CliRunner().invoke(main, list(map(str, arguments))), file

    return run


def test_a_chain_of_changes_remembers_the_stock_tokenizer(convert, base, folder, tmp_path):
    model, tokenizer = pair("uncased")
    stock_ids = tokenizer.encode(SAMPLE)
    tokenizer.backend_tokenizer.enable_truncation(8)
    hf.trim_vocabulary(model, tokenizer, ENGLISH[1], min_count=1)
    hf.export_merged(model, tokenizer, base)
    model, tokenizer = open_checkpoint(base)
    hf.extend_vocabulary(model, tokenizer, GERMAN * 2, 20)
    hf.add_tokens(model, tokenizer, ["<tool>"], name="tool")
    hf.save(model, tokenizer, folder)
    assert tokenizer.encode(SAMPLE) != stock_ids

    result, file = convert(folder, REPORTING)
    assert "not compared" in result.output
    sample_ids, other_ids, tokens = json.loads(file.read_text())
    assert (sample_ids, other_ids) == (stock_ids, tokenizer.encode("der"))
    assert (tokens[0], tokens[-1]) == ("_[PAD]", "<tool>")
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize("is_stale", [False, True])
def test_a_lost_or_stale_sentencepiece_model_is_made_again(convert, base, folder, is_stale):
    model, tokenizer = open_checkpoint(write_checkpoint("llama", base))
    hf.extend_vocabulary(model, tokenizer, GERMAN * 2, 30)
    hf.export_merged(model, tokenizer, folder)
    (folder / "tokenizer.model").unlink()
    if is_stale:
        shutil.copyfile(base / "tokenizer.model", folder / "tokenizer.model")
    result, file = convert(folder, COPYING, tokenize=True)
    assert "the same" in result.output
    library = sentencepiece.SentencePieceProcessor(str(file))
    assert library.encode(GERMAN[0]) == encode(tokenizer, GERMAN[0])
    assert (folder / "tokenizer.model").exists() == is_stale


def test_other_ids_are_refused_unless_accepted(convert, base, folder):
    write_checkpoint("llama", base)
    other = write_checkpoint("t5", folder) / "spiece.model"
    converter = f"import shutil, sys; shutil.copyfile({str(other)!r}, sys.argv[3])"
    result, file = convert(base, converter, tokenize=True)
    assert result.exit_code == 1
    assert "where transformers gives" in result.output
    assert not file.parent.exists()
    assert convert(base, converter, "--no-check")[0].exit_code == 0
    assert file.is_file()


def test_a_failure_names_its_cause_and_keeps_the_old_file(convert, base):
    write_checkpoint("llama", base)
    _, file = convert(base, COPYING)
    before = file.read_bytes()
    assert "--force" in convert(base, COPYING)[0].output
    failing = "import sys; open(sys.argv[3], 'w'); raise ValueError('unknown model')"
    result, _ = convert(base, failing, "--force")
    assert result.exit_code == 1
    assert result.output.endswith("ValueError: unknown model\n")
    assert [path.read_bytes() for path in file.parent.iterdir()] == [before]
    assert "has no convert_hf" in convert(base, COPYING, "--llama-cpp", base)[0].output
