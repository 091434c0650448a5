"""An export's SentencePiece model, read by the sentencepiece library, gives transformers' ids."""

import pytest
import sentencepiece
import transformers as tf

import slicenn.torch as snn
from slicenn import hf
from slicenn._core.tokenizer.sentencepiece_model import write_tokenizer
from tests.hf.llama_cpp.sentencepiece_checkpoints import KINDS, open_checkpoint, write_checkpoint
from tests.hf.vocabularies import ENGLISH, GERMAN, encode

LINES = [*ENGLISH, *GERMAN[:2], "Die Sängerin singt in Berlin"]
CHANGES = {
    "add": lambda *pair: hf.add_tokens(*pair, ["<tool>", tf.AddedToken("<done>", special=True)]),
    "extend": lambda *pair: hf.extend_vocabulary(*pair, GERMAN * 2, 30, name="german"),
    "trim": lambda *pair: hf.trim_vocabulary(*pair, [ENGLISH[1], *GERMAN], min_count=1),
}


def export(model, tokenizer, folder):
    from pathlib import Path

    write_tokenizer(tokenizer, folder, Path(tokenizer.name_or_path))


def assert_same_ids(kind, tokenizer, folder):
    name, _, _, shift = KINDS[kind]
    library = sentencepiece.SentencePieceProcessor(str(folder / name))
    reopened = tf.AutoTokenizer.from_pretrained(folder)
    for line in LINES:
        ids = [
            tokenizer.unk_token_id if library.is_unknown(n) else n + shift
            for n in library.encode(line)
        ]
        assert ids == encode(tokenizer, line) == encode(reopened, line)
    return library


@pytest.mark.parametrize("kind", KINDS)
def test_an_unchanged_tokenizer_keeps_its_file(kind, base, folder):
    export(*open_checkpoint(write_checkpoint(kind, base)), folder)
    name = KINDS[kind][0]
    assert (folder / name).read_bytes() == (base / name).read_bytes()


@pytest.mark.parametrize("changes", ["add", "extend", "trim", "add extend trim", "trim extend add"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_tokenizer_gives_the_same_ids(kind, changes, base, folder):
    model, tokenizer = open_checkpoint(write_checkpoint(kind, base))
    for change in changes.split():
        CHANGES[change](model, tokenizer)
        if change != "trim":
            snn.merge(model)
    export(model, tokenizer, folder)
    library, shift = assert_same_ids(kind, tokenizer, folder), KINDS[kind][3]
    assert len(library) + shift == len(tokenizer)
    if "add" in changes:
        tool, done = (n - shift for n in tokenizer.convert_tokens_to_ids(["<tool>", "<done>"]))
        assert library.encode("in<tool>")[-1] == tool
        assert library.is_control(done)
