"""`save` and `load`: what comes back is the model that was saved."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, hf
from tests.hf.checkpoints import (
    NF4,
    OLD_PROBE,
    PROBE,
    assert_stops,
    editing,
    files_in,
    from_base,
    make_base,
    trained_from,
    with_new_end,
)
from tests.hf.models import ARCHITECTURES, COMMON, TOKENS, WORDS, outputs, tiny, train
from tests.hf.trainers import lora_config
from tests.released import trainers_2


def trainable(model):
    return [address for address, leaf in snn.leaves(model).items() if leaf.requires_grad]


def assert_same(loaded, model, ids=PROBE):
    assert not loaded.training
    assert torch.equal(outputs(loaded, ids), outputs(model.eval(), ids))


# transformers 4 cannot save and load an untied BART, with or without slicenn.
@pytest.mark.parametrize(
    "name", [n for n in ARCHITECTURES if n != "bart-untied" or tf.__version__ >= "5"]
)
def test_each_architecture_comes_back_with_its_tokens(name, base, folder):
    model, tokenizer = trained_from(base, name, chosen=False)
    hf.save(model, tokenizer, folder)
    loaded, words = hf.load(folder)
    assert_same(loaded, model)
    assert type(loaded).__name__ == type(model).__name__
    assert words.get_vocab() == tokenizer.get_vocab()
    assert trainable(loaded) == trainable(model)
    assert loaded.config.to_dict() == model.config.to_dict()


def test_loading_and_saving_again_gives_the_same_folder(base, folder, tmp_path):
    model, tokenizer = trained_from(base)
    snn.freeze(model, "chosen")
    hf.save(model, tokenizer, str(folder))
    loaded, words = hf.load(str(folder))
    assert trainable(loaded) == ["model.embed_tokens.weight:new"]
    hf.save(loaded, words, tmp_path / "again")
    first, second = files_in(folder), files_in(tmp_path / "again")
    assert first.keys() == second.keys()
    assert first["slicenn.json"] == second["slicenn.json"]
    assert len(first["regions.safetensors"]) == len(second["regions.safetensors"])
    assert_same(hf.load(tmp_path / "again")[0], model)
    assert json.loads(first["slicenn.json"])["config"] == {"vocab_size": WORDS + 3}


def test_the_saved_dtype_is_the_default_and_options_reach_the_base(base, folder):
    model, tokenizer = trained_from(base, dtype=torch.bfloat16)
    hf.save(model, tokenizer, folder)
    assert_same(hf.load(folder)[0], model)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "use_cache": False}
    loaded, _ = hf.load(folder, **options)
    assert loaded.dtype == torch.float32 and not loaded.config.use_cache
    assert loaded.config._attn_implementation == "eager"


def test_a_quantized_model_comes_back_quantized_unless_told_otherwise(base, folder):
    model, tokenizer = trained_from(base, quantization_config=NF4, device_map="cpu")
    hf.save(model, tokenizer, folder)
    loaded, _ = hf.load(folder, device_map="cpu")
    for module in loaded.modules():
        vars(module).update({"support_avx512bf16_for_cpu": False})
    assert_same(loaded, model)
    floats, _ = hf.load(folder, quantization_config=None)
    assert not getattr(floats, "is_quantized", False)
    assert_close(snn.leaves(floats, "chosen"), snn.leaves(model, "chosen"))


def test_changed_settings_come_back(base, folder):
    model, tokenizer = trained_from(base, rms_norm_eps=0.1)
    model.config.pad_token_id = WORDS + 1  # the base has no such row
    model.generation_config.update(do_sample=True, temperature=0.5, eos_token_id=[WORDS, 7])
    hf.save(model, tokenizer, folder)
    loaded, _ = hf.load(folder)
    assert_same(loaded, model)
    assert loaded.config.pad_token_id == WORDS + 1
    assert loaded.generation_config.temperature == 0.5
    assert loaded.generation_config.eos_token_id == [WORDS, 7]


def test_a_model_that_was_built_in_memory_loads_on_a_named_base(base, folder, tokenizer):
    model = tiny("llama")
    hf.add_tokens(model, tokenizer, TOKENS)
    snn.train_only(model, "new")
    train(model, PROBE)
    hf.save(model, tokenizer, folder)
    assert_same(hf.load(folder, base=make_base(base))[0], model)


def test_a_base_named_by_a_relative_path_is_found_from_elsewhere(base, folder, monkeypatch):
    monkeypatch.chdir(make_base(base).parent)
    model, tokenizer = trained_from(base.relative_to(base.parent))
    hf.save(model, tokenizer, folder)
    monkeypatch.chdir(folder)
    assert_same(hf.load(".")[0], model)


@pytest.mark.parametrize("grown", [0, 2])
def test_a_classifier_comes_back_with_its_head_and_labels(grown, base, folder):
    labels = {0: "good", 1: "bad", 2: "odd"}
    model = tf.AutoModelForSequenceClassification.from_pretrained(
        make_base(base, "bert"), id2label=labels
    )
    snn.choose(model, "*.query", share=0.2)
    if grown:
        snn.grow(model, "classifier", grown)
    snn.train_only(model, "*:[cn]*")
    hf.save(model, None, folder)
    loaded, tokenizer = hf.load(folder)
    assert_same(loaded, model, OLD_PROBE)
    assert tokenizer is None
    assert loaded.config.id2label == model.config.id2label
    assert loaded.num_labels == model.num_labels


def test_a_classifier_with_an_adapter_and_tokens_comes_back(base, folder):
    model = tf.AutoModelForSequenceClassification.from_pretrained(make_base(base, "bert"))
    tokenizer = tf.AutoTokenizer.from_pretrained(base)
    hf.add_tokens(model, tokenizer, TOKENS)
    config = lora_config(task_type="SEQ_CLS", target_modules=["query"], init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.classifier.modules_to_save.default.bias.data += 1
    hf.save(model, tokenizer, folder)
    assert_same(hf.load(folder)[0], model)


def test_regions_in_a_head_that_peft_copies_come_back(base, folder):
    model = tf.AutoModelForSequenceClassification.from_pretrained(make_base(base, "bert"))
    snn.choose(model, "classifier", "*.value", share=0.2)
    model = peft.get_peft_model(model, lora_config(task_type="SEQ_CLS", target_modules=["query"]))
    snn.unfreeze(model, "chosen")
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        torch.nn.init.normal_(parameter)
    hf.save(model, None, folder)
    assert_same(hf.load(folder)[0], model, OLD_PROBE)


@pytest.mark.filterwarnings("ignore:.*(PiSSA|tie_word_embeddings)")
@pytest.mark.parametrize(
    "options",
    [{"init_lora_weights": "pissa"}, {"modules_to_save": ["lm_head"]}, {"bias": "all"}],
    ids=str,
)
def test_an_adapter_that_reaches_into_the_base_comes_back(options, base, folder):
    model, tokenizer = trained_from(base, "phi", chosen=False)
    model = peft.get_peft_model(model, lora_config(**options))
    train(model, PROBE)
    hf.save(model, tokenizer, folder)
    assert_same(hf.load(folder)[0], model)


@pytest.mark.parametrize("name", ["llama", "phi", "bert"])
@pytest.mark.parametrize("history", ["merged", "frozen", "resized by hand"])
def test_the_model_comes_back_whatever_changed_it(history, name, base, folder):
    model, tokenizer = from_base(base, name)
    if history == "resized by hand":
        tokenizer.add_tokens(TOKENS)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        hf.split_tokens(model, range(WORDS, WORDS + 3))
        snn.train_only(model, "tokens")
    else:
        hf.add_tokens(model, tokenizer, TOKENS)
    train(model, PROBE)
    if history == "merged":
        snn.merge(model)
    model.requires_grad_(False)
    hf.save(model, tokenizer, folder)
    loaded, words = hf.load(folder)
    assert_same(loaded, model)
    assert loaded.config.vocab_size == len(words) == WORDS + 3


@pytest.mark.parametrize("name", ["llama", "phi", "bart"])
@pytest.mark.parametrize("size", [WORDS + 3, WORDS - 3])
def test_a_base_that_was_resized_before_any_region_comes_back(size, name, base, folder, tmp_path):
    model, tokenizer = from_base(base, name)
    model.resize_token_embeddings(size, mean_resizing=False)
    snn.choose(model, "*.q_proj", share=0.2)
    hf.save(model, tokenizer, tmp_path / "first")
    hf.save(*hf.load(tmp_path / "first"), folder)
    assert_same(hf.load(folder)[0], model, [9, size - 1])


@pytest.mark.parametrize("with_tokens", [False, True])
def test_a_learned_prompt_comes_back(with_tokens, base, folder):
    model, tokenizer = from_base(base)
    snn.choose(model, share=0.2)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(model, config)
    if with_tokens:
        hf.add_tokens(model, tokenizer, TOKENS)
    hf.save(model, tokenizer, folder)
    loaded, _ = hf.load(folder)
    assert_same(loaded, model, PROBE if with_tokens else OLD_PROBE)
    assert loaded.prompt_encoder["default"].embedding.weight.requires_grad


@pytest.mark.parametrize("copied", [False, True])
def test_a_weight_that_was_drawn_in_another_shape_comes_back(copied, base, folder):
    model, tokenizer = from_base(base, "gpt2", n_positions=20, ignore_mismatched_sizes=True)
    model = copy.deepcopy(model) if copied else model
    snn.choose(model, share=0.2)
    hf.save(model, tokenizer, folder)
    assert_same(hf.load(folder)[0], model, OLD_PROBE)


def test_an_adapter_s_biases_do_not_round_a_region(base, folder):
    model, tokenizer = from_base(base, "phi", dtype=torch.bfloat16)
    hf.add_tokens(model, tokenizer, TOKENS)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], bias="all"))
    train(model, PROBE, lr=1e-4)
    hf.save(model, tokenizer, folder)
    assert_close(snn.leaves(hf.load(folder)[0], "new"), snn.leaves(model, "new"), rtol=0, atol=0)


def test_a_wider_region_is_not_taken_for_the_model_s_dtype(base, folder):
    model, tokenizer = from_base(base, dtype=torch.bfloat16)
    hf.split_tokens(model, range(WORDS))
    hf.save(model, tokenizer, folder)
    assert hf.load(folder)[0].model.norm.weight.dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore:.*no field of the")  # until the last of the three has grown
@pytest.mark.parametrize("merged", [False, True])
def test_grown_layers_come_back(merged, base, folder):
    model, tokenizer = from_base(base)
    for path, axis in {"*.up_proj": 0, "*.gate_proj": 0, "*.down_proj": 1}.items():
        snn.grow(model, path, 4, axis=axis)
    train(model, OLD_PROBE)
    if merged:
        snn.merge(model)
    hf.save(model, tokenizer, folder)
    loaded, _ = hf.load(folder)
    assert_same(loaded, model, OLD_PROBE)
    assert loaded.config.intermediate_size == model.config.intermediate_size
    snn.unload(loaded)
    assert_same(loaded, from_base(base)[0], OLD_PROBE)


@pytest.mark.parametrize("style", ["wrapped", "added", "two"])
def test_an_adapter_comes_back_beside_the_regions(style, base, folder):
    model, tokenizer = trained_from(base)
    config = lora_config(init_lora_weights=False)
    if style == "added":
        model.add_adapter(config)
    else:
        model = peft.get_peft_model(model, config)
    if style == "two":
        model.add_adapter("other", lora_config(init_lora_weights=False, r=3))
        model.set_adapter("other")
    snn.unfreeze(model, "new")
    hf.save(model, tokenizer, folder)
    loaded, _ = hf.load(folder)
    assert_same(loaded, model)
    assert trainable(loaded) == trainable(model)


def test_a_later_save_leaves_nothing_of_an_earlier_one(base, folder):
    model, tokenizer = trained_from(base)
    hf.save(peft.get_peft_model(copy.deepcopy(model), lora_config()), tokenizer, folder)
    (folder / "notes.txt").write_text("mine")
    tokenizer.chat_template = None
    hf.save(model, tokenizer, folder)
    loaded, words = hf.load(folder)
    assert_same(loaded, model)
    assert words.chat_template is None
    assert not list(folder.glob("adapter*")) and (folder / "notes.txt").read_text() == "mine"


def test_a_processor_comes_back(base, folder):
    model, tokenizer = trained_from(base, chosen=False)
    processor = tf.Wav2Vec2BertProcessor(tf.SeamlessM4TFeatureExtractor(stride=3), tokenizer)
    hf.save(model, processor, folder)
    loaded, found = hf.load(folder)
    assert_same(loaded, model)
    assert found.feature_extractor.stride == 3
    assert found.tokenizer.get_vocab() == tokenizer.get_vocab()


def test_a_new_end_token_and_template_are_served(base, folder):
    model, tokenizer = with_new_end(base)
    hf.save(model, tokenizer, folder)
    assert model.generation_config.eos_token_id == 2
    assert_stops(*hf.load(folder))
    stock = from_base(base)
    hf.add_tokens(*stock, ["<other>"], name="other")  # so that the folder's ids move
    hf.load_tokens(*stock, folder)
    assert_stops(*stock)


def test_a_folder_without_a_description_opens_with_its_base_named(base, folder):
    model, tokenizer = with_new_end(base)
    model = peft.get_peft_model(model, lora_config(init_lora_weights=False))
    hf.save(model, tokenizer, folder)
    (folder / "slicenn.json").unlink()
    loaded, words = hf.load(folder, base=base)
    assert_same(loaded, model, [9, WORDS])
    assert_stops(loaded, words)


@pytest.mark.xfail(tf.__version__ < "5", reason="transformers 5 and PEFT 0.22 wrote the sample")
@pytest.mark.parametrize("run", ["with_regions", "callback"])
def test_a_checkpoint_of_release_2_opens_with_its_base_named(run, base):
    """The truth is that release's own way to load it."""
    checkpoint = Path(__file__).parents[2] / f"data/release2/trainer_{run}/checkpoint-2"
    model, tokenizer = trainers_2.stock()
    model.save_pretrained(base)
    hf.load_tokens(model, tokenizer, checkpoint / "regions.safetensors")
    if run == "callback":
        model = peft.PeftModel.from_pretrained(model, checkpoint)
    loaded, words = hf.load(checkpoint, base=base)
    assert_same(loaded, model, [4, 8, 6, 9])
    assert words.get_vocab() == tokenizer.get_vocab()


def test_one_part_of_a_checkpoint_comes_back_with_its_nested_settings(base, folder, tokenizer):
    text, vision = COMMON | {"vocab_size": WORDS}, COMMON | {"image_size": 8, "patch_size": 4}
    tf.CLIPModel(tf.CLIPConfig(text_config=text, vision_config=vision)).save_pretrained(base)
    tokenizer.eos_token = "w3"
    for cls in (tf.CLIPTextModel, tf.CLIPModel):
        model, words = cls.from_pretrained(base), copy.deepcopy(tokenizer)
        hf.add_tokens(model, words, TOKENS, init=torch.randn(3, 16))
        hf.save(model, words, folder)
        loaded, _ = hf.load(folder)
        assert loaded.config.to_dict() == model.config.to_dict()
        ids = torch.tensor([[WORDS, 9, 3]])
        pooled = [getattr(m, "text_model", m)(ids).pooler_output for m in (loaded, model)]
        assert torch.equal(*pooled)


def test_a_base_with_its_own_code_loads_only_if_the_user_trusts_it(base, folder, monkeypatch):
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(base.parent / "modules"))
    (make_base(base) / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig): model_type = 'own'\n"
        "class Own(LlamaForCausalLM): config_class = OwnConfig\n"
    )
    with editing(base / "config.json") as config:
        config["model_type"] = "own"
        config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    model = tf.AutoModelForCausalLM.from_pretrained(base, trust_remote_code=True)
    snn.choose(model, share=0.2)
    snn.train_only(model, "chosen")
    train(model, OLD_PROBE)
    hf.save(model, None, folder)
    with pytest.raises(SliceError, match="trust_remote_code"):
        hf.load(folder)
    assert_same(hf.load(folder, trust_remote_code=True)[0], model, OLD_PROBE)


def test_the_stock_tokenizer_does_not_lose_the_new_tokens(base, folder):
    model, tokenizer = trained_from(base)
    hf.save(copy.deepcopy(model), tf.AutoTokenizer.from_pretrained(base), folder)
    assert hf.load(folder)[1].get_vocab() == tokenizer.get_vocab()


def test_the_remembered_tokenizer_is_in_no_pickle(base):
    model, _ = trained_from(base)
    snn.merge(model)
    assert b"Tokenizer" not in pickle.dumps(model) and b"slicenn._" not in pickle.dumps(model)


def test_a_moved_base_is_given_by_hand(base, folder, tmp_path):
    model, tokenizer = trained_from(base)
    hf.save(model, tokenizer, folder)
    moved = shutil.move(base, tmp_path / "moved")
    loaded, words = hf.load(folder, base=moved)
    hf.save(loaded, words, folder)
    assert_same(hf.load(folder)[0], model)


def test_the_card_shows_a_user_s_text_as_text_and_an_edited_card_stays(base, folder):
    model, tokenizer = from_base(base.with_name("<img src=x>"))
    hf.add_tokens(model, tokenizer, ["<script>", "[a](b)|`c`", "\x1b[2J"])
    hf.save(model, tokenizer, folder)
    card = (folder / "README.md").read_text()
    assert "&#60;script&#62;" in card and str(base.parent) not in card
    assert not any(text in card for text in ("<script", "<img", "[a]", "`c`", "\x1b"))
    (folder / "README.md").write_text("my own")
    hf.save(model, tokenizer, folder)
    assert (folder / "README.md").read_text() == "my own"


def test_settings_that_would_run_code_are_ignored(base, folder):
    model, tokenizer = trained_from(base)
    hf.save(model, tokenizer, folder)
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    with editing(folder / "slicenn.json") as body:
        body["config"] |= {
            "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
            "attn_implementation": "unknown",
            "_attn_implementation_internal": "unknown",
            "trust_remote_code": True,
        }
    with editing(folder / "tokenizer_config.json") as body:
        body |= {"auto_map": {"AutoTokenizer": ["own.Words", None]}, "trust_remote_code": True}
    loaded, _ = hf.load(folder)
    assert_same(loaded, model)
    assert loaded.config.to_dict() == model.config.to_dict()


def test_trainable_tokens_of_peft_s_come_back_over_a_grown_table(base, folder):
    model, tokenizer = trained_from(base, chosen=False)
    config = peft.LoraConfig(target_modules=["v_proj"], trainable_token_indices=[4])
    model = peft.get_peft_model(model, config)
    train(model, PROBE)
    hf.save(model, tokenizer, folder)
    assert_same(hf.load(folder)[0], model, PROBE)


def test_the_tokens_load_before_an_adapter_that_copies_their_tables(base, folder):
    model, tokenizer = trained_from(base, "llama-untied", chosen=False)
    config = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["embed_tokens", "lm_head"])
    model = peft.get_peft_model(model, config)
    snn.unfreeze(model, "new")
    train(model, PROBE)
    hf.save(model, tokenizer, folder)
    fresh, fresh_tokenizer = from_base(base, "llama-untied")
    hf.load_tokens(fresh, fresh_tokenizer, folder)
    assert_same(peft.PeftModel.from_pretrained(fresh, folder), model, PROBE)


def test_a_new_end_token_outlasts_a_merge(base, folder):
    model, tokenizer = with_new_end(base)
    snn.merge(model)
    hf.save(model, tokenizer, folder)
    assert_stops(*hf.load(folder))
