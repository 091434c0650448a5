"""The token verbs on quantized models and on overlays, and `unload` after them."""

import copy
import functools

import bitsandbytes as bnb
import pytest
import torch
import transformers as tf
from torch import nn
from torch.testing import assert_close
from torchao.quantization import Int8WeightOnlyConfig, IntxWeightOnlyConfig, PerGroup, quantize_

import slicenn.torch as snn
from slicenn import at, hf
from tests.hf.models import TOKENS, WORDS, outputs, tiny, tiny_tokenizer, train
from tests.hf.vocabularies import GERMAN, encode, pair

OLD, MIXED = [5, 9, 7], [5, WORDS, 9, WORDS + 2, 7, WORDS + 1]


def nf4(model, head=True):
    """Each of these returns the model, and one of floats that has the same values."""
    floats = copy.deepcopy(model)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and (head or path != "lm_head"):
            packed = bnb.nn.LinearNF4(
                layer.in_features, layer.out_features, layer.bias is not None, torch.float32
            )
            packed.load_state_dict(layer.state_dict())
            packed.support_avx512bf16_for_cpu = False
            model.set_submodule(path, packed.to("cpu"))
            values = bnb.functional.dequantize_4bit(packed.weight.data, packed.weight.quant_state)
            floats.get_submodule(path).weight.data = values
    return model, floats


def torchao(model, config, kinds):
    floats = copy.deepcopy(model)
    quantize_(model, config, lambda layer, _: isinstance(layer, kinds))
    for path, layer in model.named_modules():
        if isinstance(layer, kinds):
            floats.get_submodule(path).weight.data = layer.weight.dequantize()
    return model, floats


def overlaid(model):
    floats = copy.deepcopy(model)
    for path in ("model.embed_tokens", "lm_head"):
        snn.split(model, path, {"first": at[[2, 11]]}, overlay=True)
    return model, floats


FORMS = {
    "nf4-body": functools.partial(nf4, head=False),
    "nf4-head": nf4,
    "int8-head": functools.partial(torchao, config=Int8WeightOnlyConfig(), kinds=nn.Linear),
    "int4-both": functools.partial(
        torchao,
        config=IntxWeightOnlyConfig(torch.int4, PerGroup(8)),
        kinds=(nn.Linear, nn.Embedding),
    ),
    "overlay": overlaid,
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def bits(model):
    found = {}
    for path, tensor in [*model.named_parameters(), *model.named_buffers()]:
        found[path] = getattr(tensor, "qdata", tensor.data).clone()
    return found


@each_form
@pytest.mark.parametrize("name", ["phi", "qwen-padded", "qwen-two-spare"])
def test_tokens_train_travel_and_unload_as_on_floats(form, name, file):
    (model, floats), tokenizer = form(tiny(name)), tiny_tokenizer()
    stock = tiny(name) if form is overlaid else form(tiny(name))[0]
    for each, words in ((model, tokenizer), (floats, tiny_tokenizer())):
        ids = hf.add_tokens(each, words, TOKENS, init={"<a>": "w7 w9"})
        hf.split_tokens(each, [7])
        snn.train_only(each, "new", "tokens")
    assert_close(outputs(model, MIXED), outputs(floats, MIXED))
    before = snn.snapshot(model)
    assert train(model, MIXED) == pytest.approx(train(floats, MIXED), abs=1e-4)
    moved = {path.rpartition(":")[2] for path, far in before.moved().items() if far}
    assert moved == {"new", "tokens"}

    hf.save_tokens(model, tokenizer, file, "new", "tokens")
    for other in form(tiny(name)):
        assert hf.load_tokens(other, tiny_tokenizer(), file) == [*ids, 7]
        assert_close(outputs(other, MIXED), outputs(model, MIXED))
    hf.save_tokens(floats, tokenizer, file, "new", "tokens")
    hf.load_tokens(other := form(tiny(name))[0], tiny_tokenizer(), file)
    assert_close(outputs(other, MIXED), outputs(floats, MIXED))

    assert snn.summary(model).total == snn.summary(floats).total
    merged = copy.deepcopy(model)
    snn.merge(merged, requantize=False)
    assert_close(outputs(merged, MIXED), outputs(model, MIXED))

    expected = outputs(stock, OLD)
    with snn.disabled(model):
        assert_close(outputs(model, OLD)[:, : expected.shape[1]], expected)
    for each in (model, other):
        snn.unload(each)
        assert_close(bits(each), bits(stock), rtol=0, atol=0)
        assert torch.equal(outputs(each, OLD), expected)
        assert each.config.to_dict() == stock.config.to_dict()


def test_a_model_that_transformers_quantized(tokenizer, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    packing = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = tf.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=packing).train()
    before, config = bits(model), model.config.to_dict()
    hf.add_tokens(model, tokenizer, TOKENS)
    snn.train_only(model, "new")
    losses = train(model, MIXED)
    assert losses[-1] < losses[0]
    snn.unload(model)
    assert_close(bits(model), before, rtol=0, atol=0)
    assert model.config.to_dict() == config


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("size", ["load_in_4bit", "load_in_8bit"])
def test_a_model_with_some_layers_merged_to_floats_saves_and_loads(size, tmp_path):
    tiny("llama").save_pretrained(tmp_path / "base")
    packing = tf.BitsAndBytesConfig(**{size: True}, bnb_4bit_quant_type="nf4")
    model = tf.LlamaForCausalLM.from_pretrained(tmp_path / "base", quantization_config=packing)
    for path in ("*.q_proj", "*.up_proj"):
        snn.choose(model, path, share=0.25)
        nn.init.ones_(next(iter(snn.leaves(model, "chosen").values())))
        snn.merge(model, requantize=False)
    model.save_pretrained(tmp_path / "merged")
    loaded, ids = tf.LlamaForCausalLM.from_pretrained(tmp_path / "merged"), torch.tensor([OLD])
    assert list(map(type, loaded.modules())) == list(map(type, model.modules()))
    assert torch.equal(loaded.train()(ids).logits, model.train()(ids).logits)
    assert packing.llm_int8_skip_modules is None


@each_form
def test_merges_start_from_their_unpacked_pieces(form):
    (model, floats), (tokenizer, other) = form(pair("gpt2")[0]), [pair("gpt2")[1] for _ in "ab"]
    hf.extend_vocabulary(model, tokenizer, GERMAN, 10)
    hf.extend_vocabulary(floats, other, GERMAN, 10)
    text = encode(tokenizer, GERMAN[0])
    assert_close(outputs(model, text), outputs(floats, text))


@pytest.mark.parametrize("name", ["gpt2", "qwen-padded", "qwen-two-spare", "bert", "bart"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_unload_takes_back_one_call_after_another(name, dtype, tokenizer):
    model, earlier = tiny(name).to(dtype), []
    for region, tokens in {"new": TOKENS, "later": ["<d>"]}.items():
        earlier.append((region, copy.deepcopy(model)))
        hf.add_tokens(model, tokenizer, tokens, name=region)
        snn.train_only(model, region)
        train(model, [5, len(tokenizer) - 1], steps=1)
    for region, before in reversed(earlier):
        snn.unload(model, region)
        assert_close(bits(model), bits(before), rtol=0, atol=0)
        assert model.config.to_dict() == before.config.to_dict()
        assert repr(model) == repr(before)
