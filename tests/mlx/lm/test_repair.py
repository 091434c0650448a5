"""Giving existing tokens of an mlx-lm model a fresh start."""

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest

import slicenn.mlx as snn
from slicenn.mlx import lm
from tests.mlx import tiny
from tests.mlx.helpers import close, same

ALL = mx.arange(tiny.SIZE)


@pytest.mark.parametrize("quantized", [False, True])
def test_the_mean_of_the_trained_rows_is_set_and_taken_back(quantized, tmp_path):
    model, tokenizer = mlx_lm.load(tiny.make(tmp_path, tied=False))
    ids = tokenizer.convert_tokens_to_ids(["b", "a"])
    model.model.embed_tokens.weight[mx.array(ids)] = 0
    if quantized:
        nn.quantize(model)
    rows, logits = np.array(model.model.embed_tokens(ALL)), model(mx.array([ids]))

    assert lm.split_tokens(model, ["b", "a"], tokenizer=tokenizer, init="mean") == ids
    rows[ids] = np.delete(rows, ids, axis=0).mean(0)
    close(model.model.embed_tokens(ALL), mx.array(rows))
    snn.unload(model)
    same(model(mx.array([ids])), logits)


def test_a_text_gives_a_row(tmp_path):
    model, tokenizer = mlx_lm.load(tiny.make(tmp_path))
    expected = model.model.embed_tokens(mx.array(tokenizer.encode("xy"))).mean(0)
    lm.split_tokens(model, ["a", "<end>"], tokenizer=tokenizer, init={"<end>": "xy"})
    close(snn.leaf(model, "tokens")[1], expected)
