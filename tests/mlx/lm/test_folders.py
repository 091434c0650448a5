"""`save` and `load` in mlx-lm, and folders that pass between it and transformers."""

import contextlib
import json
import shutil

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import mlx_lm
import numpy as np
import peft
import pytest
import torch
import transformers as tf
from mlx.utils import tree_flatten
from mlx_lm.tuner.lora import LoRALinear
from mlx_lm.tuner.trainer import TrainingArgs, train
from mlx_lm.tuner.utils import linear_to_lora_layers

import slicenn.mlx as snn
import slicenn.torch
from slicenn import SliceError, hf
from slicenn.mlx import lm
from tests.hf import models as torch_models
from tests.hf.checkpoints import editing, files_in, full_disk, whole_tensors
from tests.mlx import tiny
from tests.mlx.lm.test_lm import IDS, TEXT, TOKENS, logits, trained_in_mlx, transformers_load


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.make(tmp_path_factory.mktemp("llama"), tied=False)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "saved"


def assert_alike(one, other):
    np.testing.assert_allclose(logits(*one), logits(*other), atol=2e-5)


def trainable(model):
    return sorted(dict(tree_flatten(model.trainable_parameters())))


def with_adapter(base, tmp_path, dora=False, keys=None, quantized=False):
    """New tokens, a share of some layers and an adapter, after mlx-lm's own trainer."""
    model, tokenizer = mlx_lm.load(base)
    if quantized:
        nn.quantize(model, 32, 4, class_predicate=lambda path, _: path.endswith("_proj"))
    lm.add_tokens(model, tokenizer, TOKENS)
    snn.choose(model, "*.up_proj", share=0.1)
    model.freeze()
    config = {"rank": 2, "scale": 5.0, "dropout": 0.1, "keys": keys}
    linear_to_lora_layers(model, 1, config, use_dora=dora)
    snn.unfreeze(model, "new", "chosen")
    options = TrainingArgs(batch_size=1, iters=2, adapter_file=tmp_path / "trainer.safetensors")
    train(model, optim.Adam(0.01), [(tokenizer.encode(TEXT), 0)], args=options)
    model.eval()
    return model, tokenizer


def trained_in_torch(base, **lora):
    model, tokenizer = transformers_load(base)
    hf.add_tokens(model, tokenizer, TOKENS)
    slicenn.torch.choose(model, share=0.1)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, **lora))
    else:
        model.requires_grad_(False)
    slicenn.torch.unfreeze(model, "new", "chosen")
    torch_models.train(model, tokenizer.encode(TEXT))
    return model.eval(), tokenizer


@pytest.mark.parametrize(
    "options",
    [{}, {"quantized": True}, {"dora": True}, {"keys": ["model.embed_tokens", "mlp.down_proj"]}],
    ids=["lora", "quantized", "dora", "embedding"],
)
def test_tokens_regions_and_an_adapter_come_back(options, base, folder, tmp_path):
    trained = with_adapter(base, tmp_path, **options)
    expected = logits(*trained)
    lm.save(*trained, folder)
    loaded = lm.load(folder)
    assert np.array_equal(logits(*loaded), expected) and np.array_equal(logits(*trained), expected)
    assert trainable(loaded[0]) == trainable(trained[0])
    lm.save(*loaded, tmp_path / "again")
    for name in ("slicenn.json", "adapter_config.json"):
        assert (tmp_path / "again" / name).read_text() == (folder / name).read_text()


def test_transformers_opens_a_folder_from_mlx(base, folder, tmp_path):
    trained = with_adapter(base, tmp_path)
    lm.save(*trained, folder)
    assert_alike(hf.load(folder), trained)
    lm.save(*with_adapter(base, tmp_path, dora=True), folder)
    with pytest.raises(SliceError, match=r"slicenn\.mlx\.lm\.load"):
        hf.load(folder)


@pytest.mark.parametrize(
    "lora",
    [{}, {"lora_alpha": 8}, {"use_rslora": True, "alpha_pattern": {"q_proj": 3}}],
    ids=["no adapter", "lora", "rslora"],
)
def test_mlx_opens_a_folder_from_transformers(lora, base, folder):
    trained = trained_in_torch(base, **lora)
    hf.save(*trained, folder)
    assert_alike(lm.load(folder), trained)


def test_an_adapter_that_mlx_lm_cannot_run_is_refused(base, folder):
    hf.save(*trained_in_torch(base, use_dora=True), folder)
    with pytest.raises(SliceError, match="slicenn export"):
        lm.load(folder)


@pytest.mark.parametrize("scaling", [{}, {"rope_type": "linear", "factor": 4.0}], ids=str)
def test_rotary_settings_reach_mlx_lm(scaling, folder, tmp_path):
    base = tiny.make(tmp_path / "base")
    with editing(tmp_path / "base" / "config.json") as config:
        config["rope_parameters"] |= {"rope_theta": 50.0, **scaling}
    trained = trained_in_torch(base)
    hf.save(*trained, folder)
    hf.export_merged(*trained, tmp_path / "merged")
    assert_alike(lm.load(folder), trained)
    assert_alike(mlx_lm.load(tmp_path / "merged"), trained)
    assert_alike(transformers_load(tmp_path / "merged"), trained)


def test_settings_and_dtype_come_back_in_both_libraries(folder, tmp_path):
    base = tiny.make(tmp_path / "base", dtype=torch.bfloat16)
    model, tokenizer = mlx_lm.load(base, model_config={"rope_theta": 50.0})
    model.set_dtype(mx.float32)
    lm.add_tokens(model, tokenizer, TOKENS)
    snn.train_only(model, "new")
    lm.save(model, None, folder)
    assert_alike(lm.load(folder), (model, tokenizer))
    assert_alike(hf.load(folder), (model, tokenizer))


def test_a_new_end_token_and_template_come_back(base, folder):
    model, tokenizer = trained_in_mlx(base)
    tokenizer.eos_token, tokenizer.chat_template = "<two>", "new"
    tokenizer.add_eos_token("<three>")
    lm.save(model, tokenizer, folder)
    stock = mlx_lm.load(base)
    assert lm.load_tokens(*stock, folder) == IDS
    for _, each in (stock, lm.load(folder)):
        assert each.eos_token_ids == {tiny.SIZE - 1, *IDS[1:]}
        assert (each.eos_token, each.chat_template, each.has_chat_template) == (
            "<two>",
            "new",
            True,
        )
    assert hf.load(folder)[0].generation_config.eos_token_id == [tiny.SIZE - 1, *IDS[1:]]


def test_a_generation_config_survives_a_round_through_mlx(base, folder):
    model, tokenizer = trained_in_torch(base)
    model.generation_config.repetition_penalty = 1.5
    hf.save(model, tokenizer, folder)
    lm.save(*lm.load(folder), folder)
    assert hf.load(folder)[0].generation_config.repetition_penalty == 1.5


def test_a_base_that_is_missing_wrong_or_runs_code_is_refused(base, folder, tmp_path):
    lm.save(*trained_in_mlx(base), folder)
    with pytest.raises(SliceError, match="no folder on this machine"):
        lm.load(folder, base=tmp_path / "absent")
    other = tiny.make(tmp_path / "other", tied=False)
    model = tf.AutoModelForCausalLM.from_pretrained(other)
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    model.save_pretrained(other)
    with pytest.raises(SliceError, match="on the base"):
        lm.load(folder, base=other)
    with editing(tmp_path / "other" / "config.json") as config:
        config["model_file"] = "own.py"
    with pytest.raises(SliceError, match="trust_remote_code"):
        lm.load(folder, base=other)


def test_a_folder_cannot_name_a_model_file(base, folder):
    trained = trained_in_mlx(base)
    lm.save(*trained, folder)
    with editing(folder / "slicenn.json") as body:
        body["config"]["model_file"] = "own.py"
    assert_alike(lm.load(folder), trained)
    assert json.loads((folder / "slicenn.json").read_text())["base"]["name"] == base


def test_a_full_disk_leaves_what_was_there(base, folder):
    model, tokenizer = trained_in_mlx(base)
    lm.save(model, tokenizer, folder)
    before = files_in(folder)
    with pytest.raises(SliceError, match="cannot write there"), full_disk(100):
        lm.save(model, tokenizer, folder)
    assert files_in(folder) == before


@pytest.mark.parametrize("before", ["nothing", "a fused LoRA", "a lost checkpoint", "damage"])
def test_a_folder_is_the_difference_from_the_checkpoint(before, base, folder, tmp_path):
    copy = shutil.copytree(base, tmp_path / "copy")
    model, tokenizer = mlx_lm.load(str(copy))
    attention = model.layers[0].self_attn
    if before != "nothing":
        lora = LoRALinear.from_base(attention.q_proj, r=2)
        lora.lora_b = mx.random.normal(lora.lora_b.shape) / 10
        attention.q_proj = lora.fuse()
    lm.add_tokens(model, tokenizer, TOKENS)
    if before == "a lost checkpoint":
        shutil.rmtree(copy)
    elif before == "damage":
        (copy / "config.json").write_text("cut")
    mx.random.seed(2**40 + 3)
    said = pytest.warns(UserWarning, match="saved whole")
    with contextlib.nullcontext() if before == "nothing" else said:
        lm.save(model, tokenizer, folder)
    assert mx.random.state[0].tolist() == mx.random.key(2**40 + 3).tolist()
    assert np.array_equal(logits(*lm.load(folder, base=base)), logits(model, tokenizer))
    assert len(whole_tensors(folder)) == {"nothing": 0, "a fused LoRA": 1}.get(
        before, len(tree_flatten(mlx_lm.load(base)[0].parameters()))
    )


def test_a_norm_that_was_kept_wider_is_not_rounded(base, folder):
    model, tokenizer = mlx_lm.load(base)
    model.set_dtype(mx.bfloat16)
    lm.add_tokens(model, tokenizer, TOKENS)
    model.model.norm.weight = model.model.norm.weight.astype(mx.float32) + 0.001
    lm.save(model, tokenizer, folder)
    assert lm.load(folder)[0].model.norm.weight.tolist() == model.model.norm.weight.tolist()


def test_a_packed_checkpoint_is_compared_too(base, folder, tmp_path):
    mlx_lm.convert(str(base), str(tmp_path / "packed"), quantize=True, q_group_size=32)
    model, tokenizer = mlx_lm.load(str(tmp_path / "packed"))
    changed = model.layers[0].self_attn.q_proj
    lm.add_tokens(model, tokenizer, TOKENS)
    lm.save(model, tokenizer, folder)
    assert whole_tensors(folder) == set()
    assert np.array_equal(logits(*lm.load(folder)), logits(model, tokenizer))
    lora = LoRALinear.from_base(changed, r=2)
    lora.lora_b = mx.random.normal(lora.lora_b.shape) / 10
    model.layers[0].self_attn.q_proj = lora.fuse()
    with pytest.raises(SliceError, match="q_proj"):
        lm.save(model, tokenizer, folder)


def test_the_user_s_files_and_other_models_stay(base, folder, tmp_path):
    trained, other = trained_in_mlx(base), shutil.copytree(base, tmp_path / "other")
    lm.save(*trained, folder)
    (folder / "vocab.txt").write_text("mine")
    before = files_in(tmp_path)
    lm.save(*trained, folder)
    for target, message in [(base, "is the model's base"), (other, "holds a whole model")]:
        with pytest.raises(SliceError, match=message):
            lm.save(*trained, target)
    assert files_in(tmp_path) == before


def test_a_relative_path_outlasts_a_change_of_directory(base, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(base, tmp_path / "here" / "copy").parent)
    model, tokenizer = mlx_lm.load("copy")
    lm.add_tokens(model, tokenizer, TOKENS)
    monkeypatch.chdir(tmp_path)
    lm.save(model, tokenizer, folder)
    assert whole_tensors(folder) == set()
    assert np.array_equal(logits(*lm.load(folder)), logits(model, tokenizer))
