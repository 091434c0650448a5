"""`export_peft`, as `AutoPeftModel` and `pipeline` open it: the trained model, or a refusal."""

import copy
import json

import diffusers
import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, at, hf
from tests.hf.checkpoints import OLD_PROBE, PROBE, from_base, make_base, trained_from
from tests.hf.models import IDS, TOKENS, WORDS, outputs, train
from tests.hf.trainers import lora_config

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")  # PEFT's, of tied tables
DROPS_THE_BIAS = pytest.mark.xfail(
    peft.__version__ < "0.22", reason="PEFT leaves out the bias of a head that it adapts"
)


def nudge(model):
    """In place of training: move all that is trainable."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) / 10


@pytest.mark.parametrize("cls", [peft.AutoPeftModel, peft.AutoPeftModelForCausalLM])
@pytest.mark.parametrize("chosen", [False, True])
def test_auto_classes_open_an_export_with_new_tokens(cls, chosen, base, folder):
    model, tokenizer = trained_from(base, chosen=chosen)
    hf.export_peft(model, folder, tokenizer if chosen else None)
    assert_close(outputs(cls.from_pretrained(folder), PROBE), outputs(model, PROBE))
    assert tf.AutoTokenizer.from_pretrained(folder).get_vocab() == tokenizer.get_vocab()


@pytest.mark.parametrize(
    ("name", "unit", "with_tokens"),
    [
        ("llama", "inputs", False),
        ("llama", "inputs", True),
        ("phi", "outputs", False),
        pytest.param("phi", "outputs", True, marks=DROPS_THE_BIAS),
    ],
)
def test_a_pipeline_opens_an_export(name, unit, with_tokens, base, folder):
    model, tokenizer = from_base(base, name)
    snn.choose(model, share=0.2, unit=unit)
    if with_tokens:
        hf.split_tokens(model, [9, 4])
    snn.train_only(model, "chosen", *["*.weight:tokens"] * with_tokens)
    nudge(model)
    hf.export_peft(model, folder, tokenizer)
    served = tf.pipeline("text-generation", str(folder), device="cpu")
    assert_close(outputs(served.model, OLD_PROBE), outputs(model, OLD_PROBE))


def test_a_pipeline_takes_the_model_of_an_export_whose_tables_grew(base, folder):
    model, tokenizer = trained_from(base)
    hf.export_peft(model, folder, tokenizer)
    opened = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    served = tf.pipeline("text-generation", opened, tokenizer=str(folder), device="cpu")
    (result,) = served("w9 <a> <c>", max_new_tokens=3, do_sample=False, return_tensors=True)
    expected = model.generate(torch.tensor([[9, WORDS, WORDS + 2]]), max_new_tokens=3)
    assert result["generated_token_ids"] == expected[0].tolist()


def test_each_layer_has_its_own_rank_under_one_alpha(base, folder):
    model, _ = from_base(base)
    snn.split(model, "*.q_proj", {"a": at[:, :1]})
    snn.split(model, "*.down_proj", {"a": at[:, :7]})
    snn.train_only(model, "a")
    nudge(model)
    hf.export_peft(model, folder)
    tensors = load_file(folder / "adapter_model.safetensors")
    assert sorted(len(values) for key, values in tensors.items() if "lora_A" in key) == [1, 7]
    config = json.loads((folder / "adapter_config.json").read_text())
    assert config["rank_pattern"] == {"q_proj": 1} and not config.get("alpha_pattern")
    served = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    assert_close(outputs(served, OLD_PROBE), outputs(model, OLD_PROBE))


def test_layers_whose_paths_end_alike_are_told_apart(folder):
    def stock():
        torch.manual_seed(0)
        inner = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), inner)

    model, x = stock(), torch.randn(3, 4)
    for path, columns in {"0": 1, "1": 2, "2.0": 3}.items():
        snn.split(model, path, {"a": at[:, :columns]})
    snn.train_only(model, "a")
    nudge(model)
    hf.export_peft(model, folder)
    assert_close(peft.PeftModel.from_pretrained(stock(), folder)(x), model(x))


def test_a_loaded_folder_exports(base, folder, tmp_path):
    model, tokenizer = trained_from(base)
    hf.save(model, tokenizer, tmp_path / "first")
    hf.export_peft(hf.load(tmp_path / "first")[0], folder)
    served = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    assert_close(outputs(served, PROBE), outputs(model, PROBE))
    with pytest.raises(SliceError, match="holds regions"):
        hf.export_peft(model, tmp_path / "first")


def test_a_model_with_an_adapter_of_its_own_is_refused(base, folder):
    model = peft.get_peft_model(trained_from(base)[0], lora_config()).requires_grad_(False)
    with pytest.raises(SliceError, match="adapter of its own"):
        hf.export_peft(model, folder)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_model_that_only_bears_its_base_s_name_is_refused(name, base, folder):
    stock, _ = from_base(base, name)
    torch.manual_seed(1)  # the base was drawn with 0
    model, filled = (tf.AutoModelForCausalLM.from_config(stock.config) for _ in range(2))
    filled.to(torch.bfloat16).load_state_dict(stock.state_dict())
    for candidate in (model, filled):
        snn.choose(candidate, share=0.2)
        snn.train_only(candidate, "chosen")
        nudge(candidate)
    with pytest.raises(SliceError, match="weights are not those of"):
        hf.export_peft(model, folder)
    assert not folder.exists()
    hf.export_peft(filled, folder)
    assert (folder / "adapter_model.safetensors").is_file()


def merge_a_lora(model):
    peft.get_peft_model(model, lora_config(init_lora_weights=False)).merge_and_unload()


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({}, merge_a_lora, "differed before"),
        ({}, lambda m: m.resize_token_embeddings(WORDS + 2, mean_resizing=False), "embed_tokens"),
        ({"rms_norm_eps": 1e-5}, id, "config differs from the base's in 'rms_norm_eps'"),
        ({"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 4}, id, "config differs"),
        ({}, lambda model: model.config.update({"sliding_window": 512}), "sliding_window"),
        ({"attention_dropout": 0.5, "use_cache": False, "pad_token_id": 5}, id, None),
    ],
    ids=["merged", "resized", "epsilon", "heads", "long texts", "harmless"],
)
def test_a_change_before_the_first_call_is_not_lost(options, change, message, base, folder):
    model, _ = from_base(base, **options)
    change(model)
    snn.choose(model, share=0.2)
    snn.train_only(model, "chosen")
    nudge(model)
    if message is None:
        hf.export_peft(model, folder)
        served = peft.AutoPeftModel.from_pretrained(folder)
        assert_close(outputs(served, OLD_PROBE), outputs(model, OLD_PROBE))
    else:
        with pytest.raises(SliceError, match=message):
            hf.export_peft(model, folder)
        assert not folder.exists()


def test_a_changed_buffer_that_no_single_layer_owns_is_refused(folder):
    model = nn.Sequential(nn.Linear(4, 4))
    model.register_buffer("offset", torch.zeros(4))
    snn.choose(model, "0", share=0.5)
    model.offset += 1
    with pytest.raises(SliceError, match="offset: it trains, or has changed"):
        hf.export_peft(model, folder)


def test_running_statistics_come_along(folder):
    def stock():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))

    model, x = stock(), torch.randn(8, 4) + 3
    snn.choose(model, "0", share=0.5)
    snn.train_only(model, "chosen")
    nudge(model)
    model(x)
    hf.export_peft(model, folder)
    assert_close(peft.PeftModel.from_pretrained(stock(), folder).eval()(x), model.eval()(x))


def wavlm():
    sizes = {"conv_dim": [8], "conv_stride": [50], "conv_kernel": [50], "intermediate_size": 8}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    return tf.WavLMModel(
        tf.WavLMConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, **sizes)
    )


class ReadsWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4)])

    def forward(self, x):
        return x @ self.layers[0].weight.T


class Squashed(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


@pytest.mark.parametrize(
    ("build", "path", "message"),
    [
        (lambda: nn.TransformerEncoderLayer(8, 2, 8), "self_attn.out_proj", "without calling"),
        (lambda: nn.TransformerEncoderLayer(8, 2, 8), "linear1", "without calling"),
        (wavlm, "*.q_proj", "without calling"),
        (wavlm, "*.out_proj", "without calling"),
        (ReadsWeights, "layers.0", "without calling"),
        (lambda: nn.Sequential(Squashed(4, 4)), "0", "more than a linear map"),
    ],
)
def test_a_layer_that_a_lora_would_miss_is_refused(build, path, message, folder):
    model = build()
    snn.choose(model, path, share=0.5)
    snn.train_only(model, "chosen")
    with pytest.raises(SliceError, match=message):
        hf.export_peft(model, folder)
    assert not folder.exists()


def project(layer, x):
    return torch.einsum("...i,oi->...o", x, layer.weight)


class UsesAHelper(nn.Module):
    """It takes two arguments, so only its training can show how it uses its layers."""

    def __init__(self):
        super().__init__()
        self.called, self.passed, self.both = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x, y):
        return self.called(x) + project(self.passed, y) + self.both(x @ self.both.weight.T)


@pytest.mark.parametrize("path", ["called", "passed", "both"])
def test_training_shows_whether_a_lora_would_run(path, folder):
    model, x = UsesAHelper(), torch.randn(3, 4)
    stock = copy.deepcopy(model)
    snn.choose(model, path, share=0.5)
    snn.train_only(model, "chosen")
    (model(x, x).sum() + model.get_submodule(path).weight.norm()).backward()
    nudge(model)
    if path == "called":
        hf.export_peft(model, folder)
        assert_close(peft.PeftModel.from_pretrained(stock, folder)(x, x), model(x, x))
    else:
        with pytest.raises(SliceError, match="without calling"):
            hf.export_peft(model, folder)


def test_a_method_that_reads_a_weight_and_never_runs_does_no_harm(folder):
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    model = diffusers.UNet2DModel(
        block_out_channels=[8], norm_num_groups=2, layers_per_block=1, **blocks
    )
    stock, x = copy.deepcopy(model), torch.randn(1, 3, 4, 4)
    snn.choose(model, "*.to_[qv]", share=0.25)
    snn.train_only(model, "chosen")
    nudge(model)
    hf.export_peft(model, folder)
    assert_close(peft.PeftModel.from_pretrained(stock, folder)(x, 1).sample, model(x, 1).sample)


@pytest.mark.parametrize("kind", ["t5", "bloom", "falcon"])
def test_a_harmless_look_at_a_weight_or_a_linear_subclass_is_taken(kind, base, folder):
    if kind == "t5":
        make_base(base, "t5")
    else:
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = tf.AutoConfig.for_model(kind, vocab_size=WORDS, **sizes, **IDS)
        tf.AutoModelForCausalLM.from_config(config).save_pretrained(base)
    auto = tf.AutoModelForSeq2SeqLM if kind == "t5" else tf.AutoModelForCausalLM
    model = auto.from_pretrained(base).train()
    snn.choose(model, share=0.2)
    snn.train_only(model, "chosen")
    nudge(model)
    hf.export_peft(model, folder)
    assert all(module.training for module in model.modules())
    served = peft.AutoPeftModel.from_pretrained(folder)
    assert_close(outputs(served, OLD_PROBE), outputs(model.eval(), OLD_PROBE))


@pytest.mark.parametrize("regions", ["chosen", "new"])
def test_a_classifier_s_head_comes_along(regions, base, folder):
    model = tf.AutoModelForSequenceClassification.from_pretrained(make_base(base), num_labels=3)
    if regions == "new":
        hf.add_tokens(model, tf.AutoTokenizer.from_pretrained(base), TOKENS)
    else:
        snn.choose(model, share=0.2)
    snn.train_only(model, regions)
    nudge(model)
    hf.export_peft(model, folder)
    served = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    ids = PROBE if regions == "new" else OLD_PROBE
    assert_close(outputs(served, ids), outputs(model, ids))


def test_a_layer_that_trained_whole_comes_along(base, folder):
    model, tokenizer = trained_from(base)
    snn.unfreeze(model, "model.norm")
    train(model, PROBE)
    hf.export_peft(model, folder, tokenizer)
    served = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    assert_close(outputs(served, PROBE), outputs(model, PROBE))
