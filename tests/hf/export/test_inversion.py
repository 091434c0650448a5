"""Textual inversions, against stock diffusers with a tiny random pipeline."""

import runpy
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import save_file
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, at, hf
from tests.hf.models import COMMON, state, train
from tests.hf.vocabularies import encode, pair


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    tokenizer, small = pair("clip")[1], {"block_out_channels": (8,), "norm_num_groups": 4}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1,
        cross_attention_dim=16,
        attention_head_dim=2,
        **small,
    )
    diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(**small),
        tf.CLIPTextModel(tf.CLIPTextConfig(**COMMON, vocab_size=len(tokenizer))),
        tokenizer,
        unet,
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        None,
        None,
        requires_safety_checker=False,
    ).save_pretrained(path := tmp_path_factory.mktemp("pipeline"))
    return path


@pytest.fixture
def stock(folder):
    return lambda: diffusers.StableDiffusionPipeline.from_pretrained(folder)


def parts(pipe):
    return pipe.text_encoder, pipe.tokenizer


def table(pipe):
    return pipe.text_encoder.get_input_embeddings().state_dict()["weight"]


def draw(pipe):
    options = {"num_inference_steps": 2, "output_type": "pt", "generator": torch.manual_seed(0)}
    return pipe("a <thing>", **options).images


def test_the_example_trains_a_token_that_stock_diffusers_draws_with(folder, stock, file, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(picture := tmp_path / "thing.png")
    main = runpy.run_path(str(Path(__file__).parents[3] / "examples/textual_inversion.py"))["main"]
    trained = main([str(folder), str(picture), "--steps", "3", "--output", str(file)]).to("cpu")
    pipe = stock()
    assert torch.equal(table(trained)[:-1], table(pipe))
    start, without = table(pipe)[encode(pipe.tokenizer, "toy")].mean(0), draw(pipe)
    assert 1e-3 < (table(trained)[-1] - start).abs().max() < 1e-2
    pipe.load_textual_inversion(str(file))
    assert torch.equal(table(pipe), table(trained))
    assert_close(draw(pipe), draw(trained))
    assert not torch.equal(draw(pipe), without)


def test_several_vectors_go_both_ways(stock, file):
    trained, theirs, ours = stock(), stock(), stock()
    tokens = ["<cat>", "<cat>_1", "<cat>_2"]
    ids = hf.add_tokens(*parts(trained), tokens, init=torch.randn(3, 16))
    hf.export_textual_inversion(*parts(trained), file)
    theirs.load_textual_inversion(str(file))
    assert hf.load_tokens(*parts(ours), file, name="cat") == ids
    assert snn.leaf(ours.text_encoder, "cat").requires_grad
    for pipe in (theirs, ours):
        assert torch.equal(table(pipe), table(trained))
        assert encode(pipe.tokenizer, pipe.maybe_convert_prompt("<cat>", pipe.tokenizer)) == ids


@pytest.mark.parametrize(
    ("keys", "token"),
    [({"<cat>": 16}, "<cat>"), ({"emb_params": 16}, "xq"), ({"clip_g": 20, "clip_l": 16}, "xq")],
)
def test_other_tools_files(keys, token, stock, tmp_path):
    tensors = {key: torch.randn(width).half() for key, width in keys.items()}
    save_file(tensors, tmp_path / "xq.safetensors")
    ids = hf.load_tokens(*parts(pipe := stock()), tmp_path / "xq.safetensors")
    assert ids == encode(pipe.tokenizer, token)
    assert torch.equal(table(pipe)[-1], list(tensors.values())[-1].float())


def test_another_encoders_file_is_refused(stock, file):
    save_file({"<cat>": torch.zeros(1, 20)}, file)
    before = state(*(both := parts(stock())))
    with pytest.raises(SliceError, match="width 16"):
        hf.load_tokens(*both, file)
    assert state(*both) == before


def test_diffusers_refuses_a_token_file_and_shows_the_remedy(stock, file):
    trained, pipe = stock(), stock()
    ids = hf.add_tokens(*parts(trained), ["<cat>"])
    hf.save_tokens(*parts(trained), file, "new")
    with pytest.raises(ValueError, match="export_textual_inversion"):
        pipe.load_textual_inversion(str(file))
    assert hf.load_tokens(*parts(pipe), file) == ids


def test_what_a_textual_inversion_cannot_hold(stock, file):
    def refused(message, target=file):
        with pytest.raises(SliceError, match=message):
            hf.export_textual_inversion(model, tokenizer, target)
        assert not target.exists()

    model, tokenizer = parts(stock())
    refused("no added token")
    ids = hf.add_tokens(model, tokenizer, ["<cat>"])
    refused("suffix", file.with_suffix(".bin"))
    snn.split(model, "*.fc1.weight", {"more": at[:2]})
    refused("fc1.weight:more: it trains")
    snn.train_only(model, "*token_embedding")
    train(model, [4, *ids], steps=1)
    snn.train_only(model, "new")
    refused("token_embedding.weight:rest")
    hf.add_tokens(model, tokenizer, ["<dog>"], name="dog")
    refused("one concept")
