"""A file goes from one library's 4-bit model to another's."""

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import slicenn.torch as snn
from slicenn import hf
from slicenn.mlx import lm
from tests.hf.checkpoints import NF4
from tests.hf.models import loss_on, train
from tests.mlx import tiny

TEXT = [5, tiny.SIZE, 9, 7, tiny.SIZE, 9, 30]


def test_what_trained_in_nf4_helps_in_floats_and_in_mlx(tmp_path):
    folder, file = tiny.make(tmp_path / "base"), tmp_path / "trained.safetensors"

    def stock(**options):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
        return model.train(), AutoTokenizer.from_pretrained(folder)

    model, tokenizer = stock(quantization_config=NF4, device_map="cpu")
    hf.add_tokens(model, tokenizer, ["<a>"])
    snn.choose(model, share=0.1)
    snn.train_only(model, "new", "chosen")
    before, trained = train(model, TEXT, steps=10)[0], loss_on(model, TEXT).item()
    hf.save_tokens(model, tokenizer, file)

    fresh, floats = stock(quantization_config=NF4, device_map="cpu"), stock()
    for each in (fresh, floats):
        hf.load_tokens(*each, file)
    packed, tokenizer = mlx_lm.load(folder)
    nn.quantize(packed, group_size=32, bits=4)
    lm.load_tokens(packed, tokenizer, file)
    ids = mx.array([TEXT])
    in_mlx = nn.losses.cross_entropy(packed(ids[:, :-1]), ids[:, 1:]).mean().item()
    assert loss_on(fresh[0], TEXT).item() == trained
    others = np.array([loss_on(floats[0], TEXT).item(), in_mlx])
    assert (abs(others - trained) < (before - trained) / 3).all()
