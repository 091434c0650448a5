"""Merges, accents and further tables in mlx-lm's models."""

import re
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import mlx_lm
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.trainer import TrainingArgs, train
from transformers import AddedToken

import slicenn.hf
import slicenn.mlx as snn
from slicenn.mlx import SliceError, lm
from tests.contract.backends import assert_close
from tests.hf.vocabularies import GERMAN, pair
from tests.mlx import tiny
from tests.mlx.helpers import close, same
from tests.mlx.lm.test_lm import logits, transformers_load


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.make(tmp_path_factory.mktemp("llama"), tied=False)


def streamed(tokenizer, text):
    detokenizer = tokenizer.detokenizer
    for number in tokenizer.encode(text):
        detokenizer.add_token(number)
    detokenizer.finalize()
    return detokenizer.text


def test_both_libraries_learn_the_same_tokens_and_load_each_others(folder, tmp_path):
    ours, theirs = mlx_lm.load(folder), transformers_load(folder)
    ids = lm.extend_vocabulary(*ours, iter(GERMAN), 30)
    assert ids == slicenn.hf.extend_vocabulary(*theirs, GERMAN, 30) == list(range(257, 287))
    assert ours[0].args.vocab_size == 287
    assert streamed(ours[1], GERMAN[0]) == GERMAN[0]
    expected = logits(*theirs, GERMAN[0])
    assert_close(logits(*ours, GERMAN[0]), expected, 1e-4)
    lm.save_tokens(*ours, tmp_path / "ours", "new")
    slicenn.hf.save_tokens(*theirs, tmp_path / "theirs", "new")
    ours, theirs = mlx_lm.load(folder), transformers_load(folder)
    lm.load_tokens(*ours, tmp_path / "theirs")
    slicenn.hf.load_tokens(*theirs, tmp_path / "ours")
    for loaded in (ours, theirs):
        assert_close(logits(*loaded, GERMAN[0]), expected, 1e-4)


def test_a_quantized_model_starts_rows_from_their_pieces(folder):
    model, tokenizer = mlx_lm.load(folder)
    nn.quantize(model)
    expected = model.model.embed_tokens(mx.array(tokenizer.encode("ab"))).mean(0)
    assert lm.extend_vocabulary(model, tokenizer, ["ab"], 1) == tokenizer.encode("ab")
    close(model.model.embed_tokens(mx.array([257]))[0], expected)


def test_accented_tokens_stream_as_their_text(folder, tmp_path):
    model, tokenizer = mlx_lm.load(folder)
    ids = lm.add_tokens(model, tokenizer, ["Müller", "Herr Größe", "日本語"], init="pieces")
    text = "Müller, Herr Größe, ü 日本語"
    assert set(ids) < set(tokenizer.encode(text))
    assert streamed(tokenizer, text) == tokenizer.decode(tokenizer.encode(text)) == text
    tokenizer.save_pretrained(tmp_path)
    assert streamed(mlx_lm.tokenizer_utils.load(tmp_path), text) == text


def test_a_special_token_is_listed_and_a_letter_that_spells_a_byte_is_refused(folder, tmp_path):
    (model, tokenizer), loaded = mlx_lm.load(folder), mlx_lm.load(folder)
    with pytest.raises(SliceError, match="spelling of other bytes"):
        lm.add_tokens(model, tokenizer, ["<a>", "é"])
    assert lm.add_tokens(model, tokenizer, [AddedToken("<stop>", special=True)]) == [257]
    lm.save_tokens(model, tokenizer, tmp_path / "file", "new")
    lm.load_tokens(*loaded, tmp_path / "file")
    assert tokenizer.all_special_tokens[-1] == loaded[1].all_special_tokens[-1] == "<stop>"


def test_a_token_may_not_take_a_trained_word():
    model, tokenizer = nn.Module(), pair("uncased")[1]
    model.embed_tokens = nn.Embedding(len(tokenizer), 4)
    with pytest.raises(SliceError, match="'paris' away from its trained id"):
        lm.add_tokens(model, tokenizer, ["Paris"])
    assert len(tokenizer) == model.embed_tokens.weight.shape[0] == len(pair("uncased")[1])


def test_a_tokenizer_that_was_extended_elsewhere(folder):
    donor, tokenizer = mlx_lm.load(folder)
    ids = lm.extend_vocabulary(donor, tokenizer, GERMAN, 10)
    model = mlx_lm.load(folder)[0]
    with pytest.raises(SliceError, match="add_tokens"):
        lm.split_tokens(model, ids)
    tokens = tokenizer.convert_ids_to_tokens(ids)
    assert lm.add_tokens(model, tokenizer, tokens, init="pieces") == ids
    assert_close(logits(model, tokenizer, GERMAN[0]), logits(donor, tokenizer, GERMAN[0]), 0)


@pytest.mark.parametrize("spare", [0, 2, 7])
@pytest.mark.parametrize("form", ["floats", "overlay", "packed"])
def test_tokens_use_spare_rows_then_grow_and_unload(form, spare, folder, tmp_path):
    def stock():
        mx.random.seed(0)
        model = nn.Module()
        model.embed_tokens = nn.Embedding(257 + spare, 64)
        model.lm_head = nn.Linear(64, 257 + spare)
        model.vocab_size = 257 + spare
        if form == "packed":
            nn.quantize(model)
        return model, transformers_load(folder)[1]

    def run(model, ids):
        return model.lm_head(model.embed_tokens(mx.array(ids)))

    (model, tokenizer), (loaded, fresh), (base, _) = stock(), stock(), stock()
    if form == "overlay":
        snn.split(model, "*", {"first": snn.at[[2, 11]]}, overlay=True)
    ids = lm.add_tokens(model, tokenizer, ["<a>", "<b>", "<c>"], init=(rows := mx.ones((3, 64))))
    same(model.embed_tokens(mx.array(ids)), rows)
    close(run(model, [2, 5])[:, :257], run(base, [2, 5])[:, :257])
    assert model.vocab_size == run(model, ids).shape[1] == 257 + max(spare, 3)
    lm.save_tokens(model, tokenizer, tmp_path / "file", "new")
    lm.load_tokens(loaded, fresh, tmp_path / "file")
    close(run(loaded, [2, *ids]), run(model, [2, *ids]))
    for each in (model, loaded):
        snn.unload(each)
        assert each.vocab_size == base.vocab_size
        arrays = dict(tree_flatten(each.parameters()))
        for path, array in tree_flatten(base.parameters()):
            same(arrays.pop(path), array)
        assert not arrays


def test_a_shorter_table_for_each_layer_does_not_grow(folder):
    model = nn.Module()
    model.embed_tokens, model.embed_tokens_per_layer = nn.Embedding(257, 4), nn.Embedding(200, 4)
    lm.split_tokens(model, [5, 250])
    lm.add_tokens(model, transformers_load(folder)[1], ["<a>"])
    same(
        snn.leaf(model, "embed_tokens_per_layer:tokens"),
        model.embed_tokens_per_layer(mx.array([5])),
    )
    assert list(snn.leaves(model, "new")) == ["embed_tokens.weight:new"]


def test_a_model_that_hashes_by_its_size_is_refused(folder):
    model, tokenizer = mlx_lm.load(folder)
    model.args.ngram_vocab_size_ratio = 2
    with pytest.raises(SliceError, match="hashes ids"):
        lm.add_tokens(model, tokenizer, ["<a>"])


def test_the_manuals_recipe_for_lora(uncompiled, folder, tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "mlx.md").read_text()
    (recipe,) = re.findall(r"### With LoRA.*?```py\n(.*?)```", page, re.DOTALL)
    names = {"mx": mx, "mlx_lm": mlx_lm, "optim": optim, "snn": snn, "lm": lm, "train": train}
    names |= {"TrainingArgs": TrainingArgs, "name": folder, "data": [([5, 257, 9, 257], 0)]}
    monkeypatch.chdir(tmp_path)
    exec(recipe, names)
    served = logits(names["served"], names["served_tokenizer"], "a<good>b")
    assert_close(served, logits(names["model"], names["tokenizer"], "a<good>b"), 0)
    assert names["served"].layers[0].self_attn.q_proj.lora_b.any()
