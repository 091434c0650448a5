"""`extend_vocabulary`, and files that carry learned tokens."""

import itertools
import json
import tracemalloc
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as tf
from safetensors import safe_open
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, hf
from slicenn._core.tokenizer import llama_cpp
from slicenn._core.tokenizer.pieces import backend_without
from tests.hf.models import outputs, state, train
from tests.hf.vocabularies import ENGLISH, GERMAN, encode, pair, reopened

BPE, OTHERS = ["gpt2", "qwen", "llama", "metaspace", "clip"], ["cased", "uncased", "t5"]
each_bpe = pytest.mark.parametrize("kind", BPE)


def model_of(tokenizer):
    return json.loads(tokenizer.backend_tokenizer.to_str())["model"]


@each_bpe
def test_new_merges_follow_the_old_and_shorten_the_text(kind, tmp_path):
    (model, tokenizer), (stock, old) = pair(kind), pair(kind)
    ids = hf.extend_vocabulary(model, tokenizer, iter(GERMAN), 30)
    assert ids == list(range(len(old), len(old) + 30))
    assert len(tokenizer) == model.config.vocab_size == len(old) + 30
    assert old.get_vocab().items() < tokenizer.get_vocab().items()
    assert tokenizer.added_tokens_decoder == old.added_tokens_decoder
    merges = model_of(old)["merges"]
    assert model_of(tokenizer)["merges"][: len(merges)] == merges
    again = reopened(tokenizer, tmp_path)
    assert again.get_vocab() == tokenizer.get_vocab()
    for line in GERMAN:
        found = encode(tokenizer, line)
        assert found == encode(again, line)
        if kind != "metaspace":  # its unknown characters were one token, and lost
            assert len(found) < len(encode(old, line))
            assert tokenizer.decode(found) == old.decode(encode(old, line))
    assert "Müller".lower() in tokenizer.decode(encode(tokenizer, "der müller")).lower()
    before = encode(old, ENGLISH[0])
    assert_close(outputs(model, before)[:, : len(old)], outputs(stock, before))
    assert hf.add_tokens(model, tokenizer, ["<a>"], name="later") == [ids[-1] + 1]


@pytest.mark.parametrize("kind", OTHERS)
def test_wordpiece_and_unigram_get_characters_and_subwords(kind, tmp_path):
    (model, tokenizer), (_, old) = pair(kind), pair(kind)
    ids = hf.extend_vocabulary(model, tokenizer, GERMAN, 45)
    assert ids == list(range(len(old), len(old) + 45))
    assert old.get_vocab().items() < tokenizer.get_vocab().items()
    assert tokenizer.added_tokens_decoder == old.added_tokens_decoder
    assert tokenizer.unk_token_id in encode(old, "Köln 2024 Über") or kind == "uncased"
    assert len(encode(tokenizer, "nicht")) == 1 < len(encode(old, "nicht"))
    again = reopened(tokenizer, tmp_path)
    assert again.get_vocab() == tokenizer.get_vocab()
    for line in GERMAN:
        assert tokenizer.unk_token_id not in encode(tokenizer, line)
        assert encode(again, line) == encode(tokenizer, line)
    new = [token.lstrip("#▁") for token in tokenizer.convert_ids_to_tokens(ids)]
    rng, letters = np.random.default_rng(0), list("".join(ENGLISH).lower() + "я")
    texts = ["".join(rng.choice(letters, 6)) for _ in range(500)]
    texts = [text for text in texts if not any(token in text for token in new)]
    assert len(texts) > 20
    assert tokenizer(texts).input_ids == old(texts).input_ids


def test_a_unigram_token_only_joins_old_pieces():
    (model, tokenizer), (_, old) = pair("t5"), pair("t5")
    rng, letters = np.random.default_rng(0), list("theinlgs ")
    # No letter repeats, since "e ee" and "ee e" would have the same score.
    taught, other = (
        "".join(letter for letter, _ in itertools.groupby(rng.choice(letters, 3_000)))
        for _ in range(2)
    )
    hf.extend_vocabulary(model, tokenizer, taught, 100)
    new_ends, old_ends = (
        set(itertools.accumulate(map(len, each.tokenize(other)))) for each in (tokenizer, old)
    )
    assert new_ends < old_ends


@pytest.mark.parametrize(("kind", "token"), [("cased", "ü"), ("t5", "ü"), ("llama", "▁xz")])
def test_a_character_that_would_be_lost_comes_before_a_more_frequent_pair(kind, token):
    model, tokenizer = pair(kind)
    ids = hf.extend_vocabulary(model, tokenizer, ["ü", *["xz"] * 5], 2 if kind == "llama" else 1)
    assert tokenizer.convert_ids_to_tokens(ids[-1]) == token


@pytest.mark.parametrize("kind", OTHERS)
def test_wordpiece_and_unigram_rows_start_from_their_old_pieces(kind):
    (model, tokenizer), (stock, old) = pair(kind), pair(kind)
    hf.extend_vocabulary(
        model, tokenizer, ["nichtig", "я"], len(old.tokenize("nichtig")) + (kind == "t5")
    )
    table, rows = stock.lm_head.weight, model.state_dict()["lm_head.weight"]
    (known,), (unknown,) = encode(tokenizer, "nichtig"), encode(tokenizer, "я")
    assert_close(rows[known], table[encode(old, "nichtig")].mean(0))
    # The unknown token's row would be the same for every letter that the tokenizer lacked.
    assert not rows[unknown].allclose(table[encode(old, "я")].mean(0), atol=1e-3)


@pytest.mark.parametrize("whole_words", [False, True])
def test_llama_cpps_sample_keeps_its_ids(whole_words):
    for for_gguf in (True, False):
        model, tokenizer = pair("gpt2")
        tokenizer.backend_tokenizer.model.ignore_merges = whole_words
        before, texts = tokenizer.encode(llama_cpp.SAMPLE), ["xbeen xtold on told, на нещото"] * 2
        with pytest.warns(UserWarning, match="give only"):
            hf.extend_vocabulary(model, tokenizer, texts, 99, for_gguf=for_gguf)
        assert (tokenizer.encode(llama_cpp.SAMPLE) == before) == for_gguf


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_numbers_are_split_as_before(kind):
    (model, tokenizer), (_, old) = pair(kind), pair(kind)
    hf.extend_vocabulary(model, tokenizer, [*GERMAN, "1989 " * 99], 20)
    assert encode(tokenizer, "1989 1989") == encode(old, "1989 1989")


def test_each_merge_is_the_most_frequent_pair():
    """The truth is a recount of the whole text, as the tokenizer splits it, before each merge."""
    rng = np.random.default_rng(0)
    texts = [" ".join("".join(rng.choice(list("aaabü"), 6)) for _ in range(40)) for _ in range(3)]
    model, tokenizer = pair("gpt2")
    learned = tokenizer.convert_ids_to_tokens(
        hf.extend_vocabulary(model, tokenizer, texts, 25, for_gguf=False)
    )
    model, tokenizer = pair("gpt2")
    for step, token in enumerate(learned):
        counts, known = Counter(), tokenizer.get_vocab()
        for found in tokenizer.backend_tokenizer.encode_batch(texts):
            for (a, one), (b, other) in itertools.pairwise(
                zip(found.tokens, found.word_ids, strict=True)
            ):
                counts[a, b] += one == other and a + b not in known
        assert token == "".join(min(counts, key=lambda parts: (-counts[parts], parts)))
        hf.extend_vocabulary(model, tokenizer, texts, 1, name=f"step{step}", for_gguf=False)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_rows_start_from_their_old_pieces(kind):
    (model, tokenizer), (stock, old) = pair(kind), pair(kind)
    ids = hf.extend_vocabulary(model.bfloat16(), tokenizer, GERMAN, 40, name="german")
    spell = old.backend_tokenizer.model.tokenize
    groups = [[t.id for t in spell(token)] for token in tokenizer.convert_ids_to_tokens(ids)]
    for path in ("model.embed_tokens.weight", "lm_head.weight"):
        table = stock.state_dict()[path].bfloat16().float()
        expected = torch.stack([table[group].mean(0) for group in groups])
        assert_close(snn.leaf(model, f"{path}:german").detach(), expected)


@pytest.mark.parametrize("kind", ["llama", "metaspace"])
def test_a_new_script_gets_its_characters_and_words(kind):
    model, tokenizer = pair(kind)
    with pytest.warns(UserWarning, match="only 16 of the 99 tokens"):
        hf.extend_vocabulary(model, tokenizer, ["привет, мир 12 мир, привет 12"], 99)
    assert tokenizer.tokenize("мир привет") == ["▁мир", "▁привет"]
    assert tokenizer.decode(encode(tokenizer, "привет, мир 21")) == "привет, мир 21"


HINDI = ["कुल मिलाकर कल का मौसम अच्छा था", "मैं किताब पढ़ रहा हूँ और वह घर में है"]


@pytest.mark.parametrize("count", [10**9, 10**30])
def test_a_pre_tokenizer_that_cuts_words_is_named_with_the_least_tokens_it_allows(count):
    model, tokenizer = pair("gpt2")
    with pytest.warns(UserWarning) as caught:
        hf.extend_vocabulary(model, tokenizer, HINDI, count, for_gguf=False)
    said, words = " ".join(str(w.message) for w in caught), " ".join(HINDI).split()
    least = sum(len(encode(tokenizer, line)) for line in HINDI) / len(words)
    assert "pre-tokenizer cuts" in said and f"below {least:.2f} tokens a word" in said
    assert "Give more text" not in said


@pytest.mark.parametrize(
    ("lines", "example"), [(HINDI, "'कल' and 'कुल'"), (["má mà", "xa"], "'mà' and 'má'")]
)
def test_a_normalizer_that_drops_signs_is_named(lines, example):
    with pytest.warns(UserWarning, match=f"normalizer drops.*{example} get the same ids"):
        hf.extend_vocabulary(*pair("uncased"), lines, 1)
    hf.extend_vocabulary(*pair("cased"), lines, 1)  # it keeps them, so there is no warning


@pytest.mark.parametrize("names", [["os.path.join", "np.array"], "os.path.join", ["km/h", "/api"]])
def test_names_with_dots_or_slashes_are_text(names):
    assert len(hf.extend_vocabulary(*pair("gpt2"), names, 2)) == 2


def test_texts_in_any_spelling_give_the_same_tokens(tmp_path):
    lines = [f"{line}<|endoftext|>" for line in GERMAN] * 200
    (tmp_path / "text").write_text("".join(lines), encoding="utf-8-sig")
    found = []
    with open(tmp_path / "text", encoding="utf-8") as opened:
        decomposed = [unicodedata.normalize("NFD", line) for line in GERMAN]
        columns = np.array(GERMAN), pd.Series(GERMAN)
        for texts in (GERMAN, GERMAN[::-1], *columns, "".join(lines), opened, decomposed):
            hf.extend_vocabulary(*(both := pair("gpt2")), texts, np.int64(20))
            found.append(both[1].get_vocab())
    assert all(vocabulary == found[0] for vocabulary in found)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_memory_follows_the_distinct_words(kind):
    def peak(lines):
        rng, words, both = np.random.default_rng(0), " ".join(GERMAN).split(), pair(kind)
        texts = (
            " ".join(words[i] for i in rng.integers(len(words), size=99)) for _ in range(lines)
        )
        tracemalloc.start()
        hf.extend_vocabulary(*both, texts, 10)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(600) < peak(30) + 100_000  # the text grows by 300,000 bytes


@pytest.mark.parametrize("kind", BPE + OTHERS)
def test_a_file_carries_learned_tokens_among_added_tokens(kind, file):
    model, tokenizer = pair(kind)
    ids = hf.add_tokens(model, tokenizer, ["<a>"], name="first")
    ids += hf.extend_vocabulary(model, tokenizer, GERMAN, 20)
    ids += hf.add_tokens(model, tokenizer, ["<b>"], name="last")
    snn.train_only(model, "first", "new", "last")
    train(model, text := encode(tokenizer, f"<a>{GERMAN[0]}<b>"), steps=1)
    hf.save_tokens(model, tokenizer, file)
    stock, fresh = pair(kind)
    for _ in range(2):
        assert hf.load_tokens(stock, fresh, file) == ids
    assert encode(fresh, f"<a>{GERMAN[0]}<b>") == text
    assert torch.equal(outputs(stock, text), outputs(model, text))


@pytest.mark.parametrize("kind", ["cased", "t5"])
def test_folders_carry_wordpiece_and_unigram_tokens(kind, tmp_path):
    for each in (both := pair(kind)):
        each.save_pretrained(tmp_path / "base")
    model, tokenizer = type(both[0]).from_pretrained(tmp_path / "base"), both[1]
    hf.extend_vocabulary(model, tokenizer, GERMAN, 40)
    text = encode(tokenizer, GERMAN[0])
    hf.save(model, tokenizer, tmp_path / "saved")
    loaded = hf.load(tmp_path / "saved")
    hf.export_merged(*loaded, tmp_path / "merged")
    merged = [c.from_pretrained(tmp_path / "merged") for c in (type(model), tf.AutoTokenizer)]
    for other, its_tokenizer in (loaded, merged):
        assert encode(its_tokenizer, GERMAN[0]) == text
        assert_close(outputs(other, text), outputs(model, text))


def test_the_tokenizers_own_merges_are_not_saved(file):
    model, tokenizer = pair("gpt2")
    hf.split_tokens(model, [300])
    hf.add_tokens(model, tokenizer, ["Müller"])
    hf.save_tokens(model, tokenizer, file, "new", "tokens")
    with safe_open(file, "numpy") as opened:
        tokens = json.loads(opened.metadata()["slicenn"])["tokens"]
    assert [token["content"] for token in tokens] == ["Müller"]


def test_merges_load_after_other_tokens_and_into_spare_rows(file):
    def padded():
        model, tokenizer = pair("qwen")
        torch.manual_seed(0)
        model.resize_token_embeddings(len(tokenizer) + 50, mean_resizing=False)
        return model, tokenizer

    model, tokenizer = padded()
    ids = hf.extend_vocabulary(model, tokenizer, GERMAN, 20)
    hf.save_tokens(model, tokenizer, file, "new")
    stock, fresh = padded()
    hf.add_tokens(stock, fresh, ["<a>"], name="first")
    assert hf.load_tokens(stock, fresh, file) == [number + 1 for number in ids]
    assert fresh.tokenize(GERMAN[0]) == tokenizer.tokenize(GERMAN[0])
    assert_close(snn.leaves(stock, "new"), snn.leaves(model, "new"), rtol=0, atol=0)


def test_merges_that_build_on_another_files_say_so(file):
    model, tokenizer = pair("gpt2")
    hf.extend_vocabulary(model, tokenizer, GERMAN, 10, name="first")
    hf.extend_vocabulary(model, tokenizer, GERMAN, 30)
    hf.save_tokens(model, tokenizer, file, "new")
    before = state(*(stock := pair("gpt2")))
    with pytest.raises(SliceError, match="first load any file"):
        hf.load_tokens(*stock, file)
    assert state(*stock) == before


def test_a_tokenizer_that_was_extended_elsewhere(file, tmp_path):
    donor, tokenizer = pair("gpt2")
    ids = hf.extend_vocabulary(donor, tokenizer, GERMAN, 20)
    model, tokenizer = pair("gpt2")[0], reopened(tokenizer, tmp_path)
    tokens = [" nicht" if t == "Ġnicht" else t for t in tokenizer.convert_ids_to_tokens(ids)]
    assert " nicht" in tokens
    assert hf.add_tokens(model, tokenizer, tokens[::-1], init="pieces") == ids[::-1]
    assert_close(model.state_dict(), donor.state_dict())
    assert tokenizer.decode(encode(tokenizer, GERMAN[0])) == GERMAN[0]
    hf.save_tokens(model, tokenizer, file, "new")
    assert hf.load_tokens(*(stock := pair("gpt2")), file) == ids
    assert encode(stock[1], GERMAN[0]) == encode(tokenizer, GERMAN[0])


@pytest.mark.parametrize("kind", ["gpt2", "qwen", "llama", "cased", "t5"])
def test_a_back_end_without_some_tokens_keeps_the_other_ids(kind):
    (model, tokenizer), (_, old) = pair(kind), pair(kind)
    first, second = (hf.add_tokens(model, tokenizer, [t], name=t[1]) for t in ("<a>", "<b>"))
    learned = hf.extend_vocabulary(model, tokenizer, GERMAN, 20)
    last = hf.add_tokens(model, tokenizer, ["<c>"], name="c")
    without = backend_without(tokenizer, first + learned)
    for text in (*GERMAN, "<a>"):
        assert without.encode(text, add_special_tokens=False).ids == encode(old, text)
    assert without.encode("<b><c>", add_special_tokens=False).ids == second + last


def unread():
    raise AssertionError("the texts were read")
    yield


@pytest.mark.parametrize(
    ("kind", "texts", "count", "options", "message"),
    [
        ("gpt2", [], 5, {}, "empty"),
        ("gpt2", ["", " \n"], 5, {}, "empty"),
        ("gpt2", ENGLISH, 5, {}, "no token"),
        ("gpt2", [GERMAN[0], None], 5, {}, "holds a NoneType"),
        ("gpt2", [{"text": "a"}], 5, {}, "one column"),
        ("gpt2", Path("german.txt"), 5, {}, "opened as text"),
        pytest.param("gpt2", __file__, 5, {}, "name of a file", id="name"),
        pytest.param("gpt2", [__file__, "b.txt"], 5, {}, "name of a file", id="names"),
        ("gpt2", "/tmp/no/corpus", 5, {}, "name of a file"),
        ("gpt2", "data/corpus", 5, {}, "name of a file"),
        ("gpt2", "My Bücher.txt", 5, {}, "name of a file"),
        ("gpt2", pd.DataFrame({"corpus": GERMAN}), 5, {}, "is a DataFrame.*one column"),
        ("gpt2", unread(), 0, {}, "count is 0"),
        ("gpt2", unread(), 2.5, {}, "whole number"),
        ("gpt2", unread(), 5, {"name": "rest"}, "reserved"),
        ("python", unread(), 5, {}, "need a BPE"),
    ],
)
def test_refusals_change_nothing(kind, texts, count, options, message):
    before = state(*(both := pair(kind)))
    with pytest.raises(SliceError, match=message):
        hf.extend_vocabulary(*both, texts, count, **options)
    assert state(*both) == before
