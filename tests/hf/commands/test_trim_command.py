"""The command `slicenn trim`."""

import pytest
import transformers as tf
from torch.testing import assert_close

from tests.hf.checkpoints import files_in
from tests.hf.commands.test_command import run
from tests.hf.models import outputs, tiny
from tests.hf.vocabulary.test_trimming import words


@pytest.fixture
def text(base, tmp_path):
    tiny("bert").save_pretrained(base)
    words().save_pretrained(base)
    (tmp_path / "text.csv").write_bytes("\ufeffid,text\r\nw30,w21 w47\r\n\r\nw31,w47\r\n".encode())
    return tmp_path / "text.csv"


def test_it_writes_a_stock_folder_with_the_head_and_the_other_files(base, text, folder):
    (base / "1_Pooling").mkdir()
    for name in ("1_Pooling/config.json", "preprocessor_config.json", "spiece.model"):
        (base / name).write_text("{}")
    result = run("trim", base, text, "--column", "text", "--min-count", 2, "--out", folder)
    assert result.exit_code == 0, result.output
    assert ["Tokens", "50", "16"] in map(str.split, result.stdout.splitlines())
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    kept = words().convert_tokens_to_ids(tokenizer.convert_ids_to_tokens(range(16)))
    logits = outputs(tf.AutoModelForMaskedLM.from_pretrained(folder), tokenizer.encode("w47"))
    assert_close(logits, outputs(tiny("bert"), [47])[:, kept])
    assert (folder / "1_Pooling/config.json").is_file()
    assert (folder / "preprocessor_config.json").is_file()
    assert not (folder / "spiece.model").exists()


def test_it_does_not_overwrite_the_model(base, text):
    before = files_in(base)
    for more, message in [([], "pass --force"), (["--force"], "the model's base")]:
        result = run("trim", base, text, "--column", "text", "--out", base, *more)
        assert result.exit_code == 1 and message in result.output
    assert files_in(base) == before


def test_an_interruption_leaves_no_folder(base, text, folder, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (base / "LICENSE").write_text("It is copied last.")
    monkeypatch.setattr("shutil.copyfile", interrupt)
    result = run("trim", base, text, "--column", "text", "--out", folder)
    assert "Aborted" in result.output and not folder.exists()
