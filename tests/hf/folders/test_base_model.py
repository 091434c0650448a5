"""What the file of a transformers model holds, and which models it loads into."""

import copy

import peft
import pytest
import safetensors.torch
import torch
import transformers as tf
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, hf
from tests.hf.checkpoints import PROBE, from_base, make_base
from tests.hf.models import TOKENS, WORDS, outputs, state, tiny, tiny_tokenizer, train

IDS = torch.tensor([[9, 4, 7, 30]])


def tensors(file):
    return {key: t for key, t in safetensors.torch.load_file(file).items() if "/" not in key}


def classifier(base, seed, **options):
    torch.manual_seed(seed)
    return tf.AutoModelForSequenceClassification.from_pretrained(base, **options)


def four_bit():
    return {"quantization_config": tf.BitsAndBytesConfig(load_in_4bit=True)}


@pytest.mark.parametrize(
    ("name", "drawn"),
    [
        ("llama", {"score.weight"}),
        (
            "bert",
            {f"{m}.{p}" for m in ("bert.pooler.dense", "classifier") for p in ("weight", "bias")},
        ),
    ],
)
@pytest.mark.parametrize("prepare", [lambda m: m, copy.deepcopy, lambda m: m.double().float()])
def test_what_from_pretrained_drew_at_random_is_saved(name, drawn, prepare, base, file):
    model = prepare(classifier(make_base(base, name), seed=1))
    snn.choose(model, "*.query" if name == "bert" else "*.q_proj", share=0.2)
    snn.train_only(model, "chosen")
    snn.save_regions(model, file)
    assert {key for key in tensors(file) if ":" not in key} == drawn
    fresh = classifier(base, seed=2)
    before = fresh(IDS).logits
    snn.load_regions(fresh, file)
    assert_close(fresh(IDS).logits, model(IDS).logits)
    snn.unload(fresh)
    assert torch.equal(fresh(IDS).logits, before)


def test_a_quantized_classifier_saves_its_random_head_and_no_more(base, file):
    model = classifier(make_base(base), seed=1, **four_bit())
    snn.choose(model, "*.q_proj", share=0.2)
    snn.save_regions(model, file)
    assert {key for key in tensors(file) if ":" not in key} == {"score.weight"}


def test_a_random_head_under_peft_loads_without_peft(base, file):
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"])
    model = peft.get_peft_model(classifier(make_base(base), seed=1), config)
    snn.choose(model, "*.up_proj", share=0.2)
    snn.save_regions(model, file, "chosen", "score.original_module")
    fresh = classifier(base, seed=2)
    snn.load_regions(fresh, file)
    assert torch.equal(fresh.score.weight, model.base_model.model.score.original_module.weight)


def test_tokens_from_a_model_with_a_random_pooler_load_into_one_without(base, file):
    model, tokenizer = tf.AutoModel.from_pretrained(make_base(base, "bert")), tiny_tokenizer()
    ids = hf.add_tokens(model, tokenizer, TOKENS)
    hf.save_tokens(model, tokenizer, file)
    assert "pooler.dense.weight" in tensors(file)
    assert hf.load_tokens(*from_base(base, "bert"), file) == ids


def frozen_again(model):
    train(model, PROBE)
    return model.requires_grad_(False)


def merged_lora(model):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).merge_and_unload()


@pytest.mark.parametrize("change", [frozen_again, merged_lora])
def test_a_token_file_holds_whatever_else_changed(change, tokenizer, file):
    model, fresh = tiny("llama"), tiny("llama")
    hf.add_tokens(model, tokenizer, TOKENS)
    model = change(model)
    hf.save_tokens(model, tokenizer, file)
    hf.load_tokens(fresh, tiny_tokenizer(), file)
    assert torch.equal(outputs(fresh, PROBE), outputs(model, PROBE))


def test_a_loaded_token_file_saves_and_exports_as_it_was(tokenizer, file, tmp_path):
    model, fresh, words = tiny("llama"), tiny("llama"), tiny_tokenizer()
    hf.add_tokens(model, tokenizer, TOKENS)
    snn.train_only(model, "new")
    train(model, PROBE)
    hf.save_tokens(model, tokenizer, file)
    hf.load_tokens(fresh, words, file)
    hf.save_tokens(fresh, words, tmp_path / "again")
    assert_close(tensors(tmp_path / "again"), tensors(file), rtol=0, atol=0)
    hf.export_peft(fresh, tmp_path / "adapter")
    assert (tmp_path / "adapter" / "adapter_config.json").is_file()


@pytest.mark.parametrize("name", ["gpt2", "llama", "bart", "qwen-padded"])
def test_tokens_that_were_merged_load_onto_the_base(name, tokenizer, file):
    model, fresh, words = tiny(name), tiny(name), tiny_tokenizer()
    hf.add_tokens(model, tokenizer, TOKENS[:2])
    snn.train_only(model, "new")
    train(model, [4, WORDS, WORDS + 1])
    snn.merge(model)
    hf.add_tokens(model, tokenizer, TOKENS[2:])
    hf.save_tokens(model, tokenizer, file)
    hf.load_tokens(fresh, words, file)
    assert words.get_vocab() == tokenizer.get_vocab()
    assert fresh.config.vocab_size == model.config.vocab_size
    assert torch.equal(outputs(fresh, PROBE), outputs(model, PROBE))
    snn.unload(fresh)
    assert_close(fresh.state_dict(), tiny(name).state_dict(), rtol=0, atol=0)


def test_a_buffer_that_grew_and_changed_is_saved(tokenizer, file):
    model, fresh = tiny("bart"), tiny("bart")
    hf.add_tokens(model, tokenizer, TOKENS)
    hf.save_tokens(model, tokenizer, file)
    assert "final_logits_bias" not in tensors(file)
    model.final_logits_bias[0, -1] = 2
    hf.save_tokens(model, tokenizer, file)
    hf.load_tokens(fresh, tiny_tokenizer(), file)
    assert torch.equal(outputs(fresh, PROBE), outputs(model, PROBE))
    snn.unload(fresh)
    assert_close(fresh.state_dict(), tiny("bart").state_dict(), rtol=0, atol=0)


@pytest.fixture
def tokens(base, file):
    model, tokenizer = from_base(base)
    hf.add_tokens(model, tokenizer, TOKENS)
    hf.save_tokens(model, tokenizer, file)
    return file


@pytest.mark.parametrize("cls", [tf.AutoModelForCausalLM, tf.AutoModel])
@pytest.mark.parametrize("options", [dict, four_bit])
def test_the_same_tables_on_other_layers_are_refused(cls, options, tokens, base, tmp_path):
    hf.load_tokens(cls.from_pretrained(base, **options()), tiny_tokenizer(), tokens)
    other = tiny("llama")
    other.model.layers = tiny("llama", seed=1).model.layers
    other.save_pretrained(tmp_path / "other")
    stranger = cls.from_pretrained(tmp_path / "other", **options())
    with pytest.raises(SliceError, match=r"layers\.\*.*check_base=False"):
        hf.load_tokens(stranger, tiny_tokenizer(), tokens)


def test_a_shorter_tokenizer_does_not_overwrite_a_stock_row(tokens):
    model, words = tiny("llama"), tiny_tokenizer(WORDS - 5)
    before = state(model, words)
    with pytest.raises(SliceError, match="belongs to one of the base's own tokens"):
        hf.load_tokens(model, words, tokens)
    assert state(model, words) == before


@pytest.mark.parametrize("name", ["llama", "llama-untied"], ids=["tied", "untied"])
@pytest.mark.parametrize("storage", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_the_base_in_float8_storage_is_the_base(storage, name, file):
    from diffusers.hooks import apply_layerwise_casting

    def stored(model):
        apply_layerwise_casting(model, storage, torch.float32)
        return model

    model, fresh = tiny(name), stored(tiny(name))
    snn.choose(model, "*.q_proj", share=0.2)
    snn.train_only(model, "chosen")
    train(model, IDS[0].tolist())
    snn.save_regions(model, file)
    snn.load_regions(fresh, file)
    assert_close(fresh(IDS).logits, model(IDS).logits, rtol=0, atol=0.1)
    assert_close(snn.leaves(fresh, "chosen"), snn.leaves(model, "chosen"), rtol=0, atol=0)
    with pytest.raises(SliceError, match="differ from those of the base"):
        snn.load_regions(stored(tiny(name, seed=1)), file)


def test_token_rows_stay_fp32_through_a_cast(tokenizer):
    model = tiny("llama")
    hf.add_tokens(model, tokenizer, TOKENS)
    hf.split_tokens(model, [4])
    model.to(torch.bfloat16)
    assert {leaf.dtype for leaf in snn.leaves(model, "new", "tokens").values()} == {torch.float32}
    assert model(IDS).logits.dtype == torch.bfloat16


@pytest.mark.parametrize(
    "freeze", [lambda m: m.requires_grad_(False), lambda m: snn.freeze(m, "*")]
)
def test_a_random_head_is_saved_when_the_first_verb_was_given_only_that_head(freeze, base, file):
    model = classifier(make_base(base), seed=1)
    snn.split(model.score, "", {"first": [0]})
    freeze(model)
    snn.save_regions(model, file)
    assert set(tensors(file)) == {"score.weight:rest", "score.weight:first"}
