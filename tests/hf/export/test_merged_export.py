"""`export_merged`, against stock transformers."""

import json

import peft
import pytest
import torch
import transformers as tf
from torch import nn
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, hf
from tests.hf.checkpoints import (
    NF4,
    OLD_PROBE,
    PROBE,
    assert_stops,
    files_in,
    from_base,
    trained_from,
    with_new_end,
)
from tests.hf.models import ARCHITECTURES, TOKENS, outputs, state, train
from tests.hf.trainers import lora_config


def opened(folder, name="llama"):
    cls = getattr(tf, ARCHITECTURES[name][0])
    model, report = cls.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_exports_and_stays_as_it_was(name, base, folder):
    model, tokenizer = from_base(base, name)
    hf.add_tokens(model, tokenizer, TOKENS)
    snn.choose(model, share=0.2)
    snn.train_only(model, "new", "chosen")
    train(model, PROBE)
    before = state(model, tokenizer)
    hf.export_merged(model, tokenizer, folder)
    assert state(model, tokenizer) == before
    assert_close(outputs(opened(folder, name), PROBE), outputs(model, PROBE))
    assert tf.AutoTokenizer.from_pretrained(folder).get_vocab() == tokenizer.get_vocab()


ADAPTERS = {
    "lora": {},
    "dora": {"use_dora": True},
    "pissa": {"init_lora_weights": "pissa"},
    "on the tied head": {"target_modules": ["q_proj", "lm_head"]},
    "with a copied norm": {"modules_to_save": ["norm"]},
    "with a copied head": {"modules_to_save": ["lm_head"]},
}


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")  # PEFT's, of a tied layer's adapter
@pytest.mark.parametrize("kind", [*ADAPTERS, "added"])
def test_an_adapter_is_merged_into_the_export_alone(kind, base, folder):
    model, tokenizer = trained_from(base, chosen=False)
    if kind == "added":
        model.add_adapter(lora_config())
    else:
        model = peft.get_peft_model(model, lora_config(**ADAPTERS[kind]))
    train(model, PROBE, lr=0.05)
    before = state(model, tokenizer)
    hf.export_merged(model, tokenizer, folder)
    assert state(model, tokenizer) == before
    assert_close(outputs(opened(folder), PROBE), outputs(model, PROBE))
    config = json.loads((folder / "config.json").read_text())
    assert config["tie_word_embeddings"] == ("head" not in kind)


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|target_parameters)")
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("phi", lambda: lora_config(bias="all", use_rslora=True)),
        ("llama", lambda: lora_config(trainable_token_indices=[9, 4])),
        ("llama", lambda: peft.TrainableTokensConfig(token_indices=[9, 4])),
        ("llama", lambda: peft.LoraConfig(target_modules=["embed_tokens"])),
        ("bart", lambda: peft.LoraConfig(target_modules=["lm_head"])),
        ("t5", lambda: peft.LoraConfig(target_modules=["lm_head"])),
        ("gpt2", lambda: peft.IA3Config(fan_in_fan_out=True)),
        ("mixtral", lambda: peft.LoraConfig(target_modules="all-linear")),
    ],
    ids=["biases", "rows", "rows alone", "embedding", "bart", "t5", "ia3", "experts"],
)
def test_other_kinds_of_adapter_are_merged(name, config, base, folder):
    model = peft.get_peft_model(from_base(base, name)[0], config()).eval()
    start = outputs(model, OLD_PROBE)
    train(model, OLD_PROBE, lr=0.05)
    if name == "t5" and tf.__version__ < "5":  # which scales the output only for a tied head
        with pytest.raises(SliceError, match="once they are untied"):
            hf.export_merged(model, None, folder)
        return
    hf.export_merged(model, None, folder)
    assert not torch.allclose(outputs(model, OLD_PROBE), start, atol=1e-3)
    assert_close(outputs(opened(folder, name), OLD_PROBE), outputs(model, OLD_PROBE))


def test_a_model_with_a_layer_on_disk_exports(base, folder, tmp_path):
    places = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    options = {
        "device_map": places | {"model.layers.0": "disk"},
        "offload_folder": tmp_path / "disk",
    }
    model, tokenizer = trained_from(base, chosen=False, **options)
    hf.export_merged(model, tokenizer, folder)
    assert_close(outputs(opened(folder), PROBE), outputs(model, PROBE))
    hf.export_peft(model, tmp_path / "adapter")
    adapted = peft.AutoPeftModel.from_pretrained(tmp_path / "adapter")
    assert_close(outputs(adapted, PROBE), outputs(model, PROBE))


def test_quantized_weights_become_floats(base, folder):
    model, tokenizer = trained_from(
        base, quantization_config=NF4, device_map="cpu", dtype=torch.float32
    )
    hf.export_merged(model, tokenizer, folder)
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    assert_close(outputs(opened(folder), PROBE), outputs(model, PROBE))
    assert model.is_quantized


def test_a_half_precision_model_keeps_its_dtype(base, folder):
    model, tokenizer = trained_from(base, chosen=False, dtype=torch.bfloat16)
    hf.export_merged(model, tokenizer, folder)
    served = tf.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    assert_close(outputs(served, PROBE), outputs(model, PROBE))


def test_the_export_stops_at_a_new_end_token(base, folder):
    model, _ = with_new_end(base)
    hf.export_merged(model, None, folder)
    assert_stops(opened(folder), tf.AutoTokenizer.from_pretrained(folder))


def test_nothing_of_an_earlier_model_stays_behind(base, folder):
    model, tokenizer = trained_from(base)
    from_base(base)[0].save_pretrained(folder, max_shard_size="4KB")
    (folder / "tokenizer.model").write_text("of another tokenizer")
    hf.export_merged(model, tokenizer, folder)
    assert [file.name for file in folder.glob("*model*")] == ["model.safetensors"]
    assert_close(outputs(opened(folder), PROBE), outputs(model, PROBE))


def test_what_would_not_load_as_the_trained_model_is_refused(base, folder, tmp_path):
    def refused(message, model, tokenizer, target):
        before = files_in(tmp_path)
        with pytest.raises(SliceError, match=message):
            hf.export_merged(model, tokenizer, target)
        assert files_in(tmp_path) == before

    model, tokenizer = trained_from(base)
    hf.save(model, tokenizer, folder)
    refused("holds regions.safetensors", model, tokenizer, folder)
    refused("is the model's base", model, tokenizer, base)
    refused("lacks the model's new tokens", model, from_base(base)[1], tmp_path / "out")
    refused("expected a transformers model", nn.Linear(2, 2), None, tmp_path / "out")
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    prompted = peft.get_peft_model(from_base(base)[0], prompt)
    refused("learned prompt", prompted, None, tmp_path / "out")
    model.model.norm = nn.Sequential(model.model.norm)
    assert outputs(model, OLD_PROBE).isfinite().all()
    refused("other tensors at 'model.norm.0.weight'", model, tokenizer, tmp_path / "out")


def test_a_disabled_adapter_is_left_out(base, folder):
    model, tokenizer = trained_from(base)
    expected = outputs(model, PROBE)
    model = peft.get_peft_model(model, lora_config(init_lora_weights=False))
    with model.disable_adapter():
        hf.export_merged(model, tokenizer, folder)
    assert_close(outputs(tf.AutoModelForCausalLM.from_pretrained(folder), PROBE), expected)
