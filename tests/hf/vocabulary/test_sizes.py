"""A grown model's config follows, so that it saves and reloads."""

import diffusers
import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import slicenn.torch as snn
from tests.hf.models import COMMON, tiny

IDS = torch.tensor([[4, 7, 9]])


def bert():
    # Every size that can grow is 3 or 16, as others are, so a field cannot be told by its value.
    sizes = {"type_vocab_size": 3, "max_position_embeddings": 16, "vocab_size": 16}
    labels = {"id2label": dict(enumerate("abc"))}
    return tf.BertForSequenceClassification(tf.BertConfig(**COMMON, **sizes, **labels)).eval()


def reloaded(model, folder):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


def changed(before, after):
    return {key: value for key, value in after.items() if before.get(key) != value}


@pytest.mark.parametrize(
    ("path", "field", "size", "inputs"),
    [
        ("*.word_embeddings", "vocab_size", 18, {"input_ids": IDS + 8}),
        ("*.position_embeddings", "max_position_embeddings", 18, {"input_ids": IDS.repeat(1, 6)}),
        (
            "*.token_type_embeddings",
            "type_vocab_size",
            5,
            {"input_ids": IDS, "token_type_ids": IDS // 2},
        ),
    ],
)
def test_a_table(path, field, size, inputs, tmp_path):
    model = bert()
    before = model.config.to_dict()
    snn.grow(model, path, 2, init=torch.nn.init.normal_)
    assert changed(before, model.config.to_dict()) == {field: size}
    snn.unload(model)
    assert model.config.to_dict() == before
    snn.grow(model, path, 2, init=torch.nn.init.normal_)
    assert_close(reloaded(model, tmp_path)(**inputs).logits, model(**inputs).logits)


def test_labels_follow_in_growing_and_in_loading(tmp_path):
    torch.manual_seed(0)
    model = bert()
    torch.manual_seed(0)
    base = bert()
    snn.grow(model, "classifier", 2)
    snn.save_regions(model, tmp_path / "new", "new")
    snn.load_regions(base, tmp_path / "new")
    for each in (model, base, reloaded(base, tmp_path)):
        assert list(each.config.id2label.values()) == ["a", "b", "c", "LABEL_3", "LABEL_4"]
        assert_close(
            each(IDS, labels=torch.tensor([4])).loss, model(IDS, labels=torch.tensor([4])).loss
        )


def test_positions_that_are_offset(tmp_path):
    model = tiny("bart")
    snn.grow(model, "*.embed_positions", 8)
    assert model.config.max_position_embeddings == 40
    ids = IDS.repeat(1, 13)
    assert_close(reloaded(model, tmp_path)(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("path", "axis", "field"), [("conv_in", 1, "in_channels"), ("conv_out", 0, "out_channels")]
)
def test_a_unets_channels(path, axis, field, tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=2, **blocks).eval()
    snn.grow(unet, path, 2, axis=axis, init=torch.nn.init.normal_)
    again = reloaded(unet, tmp_path)
    sizes = {key: again.config[key] for key in ("in_channels", "out_channels")}
    assert sizes == {"in_channels": 3, "out_channels": 3} | {field: 5}
    x = torch.randn(1, sizes["in_channels"], 8, 8)
    assert_close(again(x, 3).sample, unet(x, 3).sample)


def test_a_size_that_no_field_gives_is_told():
    model = tiny("llama")
    before = model.config.to_dict()
    with pytest.warns(UserWarning, match="from_pretrained.. will not load"):
        snn.grow(model, "*.up_proj", 2)
    assert model.config.to_dict() == before
