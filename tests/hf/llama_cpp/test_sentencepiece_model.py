"""An export's SentencePiece model, read by the sentencepiece library, gives transformers' ids."""

import random

import pytest
import sentencepiece
import transformers as tf
from tokenizers.models import Unigram

import slicenn.torch as snn
from slicenn import hf
from tests.hf.llama_cpp.sentencepiece_checkpoints import KINDS, open_checkpoint, write_checkpoint
from tests.hf.vocabularies import ENGLISH, GERMAN, encode, pair

LINES = [*ENGLISH, *GERMAN[:2], "Die Sängerin singt in Berlin"]
CHANGES = {
    "add": lambda *pair: hf.add_tokens(*pair, ["<tool>", tf.AddedToken("<done>", special=True)]),
    "extend": lambda *pair: hf.extend_vocabulary(*pair, GERMAN * 2, 30, name="german"),
    "trim": lambda *pair: hf.trim_vocabulary(*pair, [ENGLISH[1], *GERMAN], min_count=1),
}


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
    hf.export_merged(*open_checkpoint(write_checkpoint(kind, base)), folder)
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
    hf.export_merged(model, tokenizer, folder)
    library, shift = assert_same_ids(kind, tokenizer, folder), KINDS[kind][3]
    assert len(library) + shift == len(tokenizer)
    if "add" in changes:
        tool, done = (n - shift for n in tokenizer.convert_tokens_to_ids(["<tool>", "<done>"]))
        assert library.encode("in<tool>")[-1] == tool
        assert library.is_control(done)


def test_overlapping_unigram_tokens_split_alike_with_the_file_s_32_bit_scores(base, folder):
    """With "ab" and "bc" learned, "abc" has two splits. llama.cpp sums the file's scores."""
    draw = random.Random(0)
    words = ["".join(draw.choices("aeinrst", k=6)) for _ in range(1_000)]
    model, tokenizer = open_checkpoint(write_checkpoint("t5", base))
    hf.extend_vocabulary(model, tokenizer, words[:500] * 2, 60)
    hf.export_merged(model, tokenizer, folder)
    file = sentencepiece.SentencePieceProcessor(str(folder / "spiece.model"))
    from_file = Unigram([(file.id_to_piece(n), file.get_score(n)) for n in range(len(file))], 2)
    served = tf.AutoTokenizer.from_pretrained(folder)
    for word in words[500:]:
        assert [token.id for token in from_file.tokenize(f"▁{word}")] == encode(served, word)


def test_a_saved_folder_has_no_stale_model_and_exports_a_right_one(base, folder, tmp_path):
    model, tokenizer = open_checkpoint(write_checkpoint("llama", base))
    CHANGES["extend"](model, tokenizer)
    hf.save(model, tokenizer, folder)
    assert_same_ids("llama", tokenizer, folder)
    hf.export_merged(*hf.load(folder), tmp_path / "export")
    assert_same_ids("llama", tokenizer, tmp_path / "export")


def test_a_list_of_tokens_is_written_again(base, folder):
    model, tokenizer = pair("uncased")
    model.save_pretrained(base)
    tokenizer.save_pretrained(base)
    tokenizer.backend_tokenizer.model.save(str(base))
    model, tokenizer = open_checkpoint(base)
    CHANGES["extend"](model, tokenizer)
    hf.export_merged(model, tokenizer, folder)
    listed = (folder / "vocab.txt").read_text(encoding="utf-8").splitlines()
    assert listed == tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
