"""`add_tokens` and `split_tokens`."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, at, hf
from tests.hf.models import (
    DECODER,
    TOKENS,
    WORDS,
    outputs,
    state,
    tiny,
    tiny_tokenizer,
    train,
)


def test_an_untied_head_and_its_bias_train_with_their_tokens(tokenizer):
    model, stock = tiny("phi"), tiny("phi")
    ids = hf.add_tokens(model, tokenizer, TOKENS)
    snn.train_only(model, "new")
    before = {key: value.clone() for key, value in model.state_dict().items()}
    train(model, [4, *ids, 7])
    for key in ("model.embed_tokens.weight", "lm_head.weight", "lm_head.bias"):
        after, old = model.state_dict()[key], stock.state_dict()[key]
        assert_close(before[key][WORDS:], old.mean(0).expand_as(before[key][WORDS:]))
        assert torch.equal(after[:WORDS], old)
        assert (after[WORDS:] != before[key][WORDS:]).all()


def test_a_masked_language_model_keeps_its_bias_tied(tokenizer):
    model = tiny("bert")
    ids = hf.add_tokens(model, tokenizer, TOKENS)
    snn.train_only(model, "new")
    head = model.cls.predictions
    before = head.bias.detach().clone()
    train(model, ids)
    assert torch.equal(head.bias, head.decoder.bias)
    assert (head.bias != before).nonzero().flatten().tolist() == ids


def test_a_padded_vocabulary_uses_its_spare_rows_then_grows():
    model, tokenizer, shapes = tiny("qwen-two-spare"), tiny_tokenizer(), []
    for name, tokens in {"first": ["<a>"], "second": ["<b>", "<c>"], "third": ["<d>"]}.items():
        ids = hf.add_tokens(model, tokenizer, tokens, name=name)
        for weight in (model.model.embed_tokens.weight, model.lm_head.weight):
            shapes.append(len(weight))
        leaf = snn.leaf(model, f"lm_head:{name}")
        leaf.data.normal_()
        assert torch.equal(model.lm_head.weight[ids], leaf)
    assert shapes == [WORDS + 2] * 2 + [WORDS + 3] * 2 + [WORDS + 4] * 2
    snn.split(model, "lm_head", {"corner": at[:3, :3]})
    expected = outputs(model, [4, *range(WORDS, WORDS + 4)])
    snn.merge(model)
    assert_close(outputs(model, [4, *range(WORDS, WORDS + 4)]), expected)
    assert torch.equal(model.lm_head.weight[:WORDS], tiny("qwen-two-spare").lm_head.weight[:WORDS])


def test_a_tokenizer_longer_than_the_table(file):
    def pair():
        tokenizer = tiny_tokenizer()
        tokenizer.add_tokens(["<image>"])
        return tiny("gemma3"), tokenizer

    model, tokenizer = pair()
    assert hf.add_tokens(model, tokenizer, ["<a>"]) == [WORDS + 1]
    snn.train_only(model, "new")
    train(model, [4, WORDS + 1, 5])
    assert snn.leaf(model, "new").shape == (1, 16)
    for selectors in ((), ("new",)):
        hf.save_tokens(model, tokenizer, file, *selectors)
        stock, fresh = pair()
        assert hf.load_tokens(stock, fresh, file, name="mine") == [WORDS + 1]
        assert_close(stock.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_table_for_each_layer_follows(tokenizer):
    sizes = {"vocab_size": WORDS, "vocab_size_per_layer_input": WORDS, "head_dim": 8}
    config = tf.Gemma4TextConfig(**DECODER, **sizes, hidden_size_per_layer_input=4)
    model = tf.Gemma4ForCausalLM(config)
    ids = hf.add_tokens(model, tokenizer, TOKENS)
    rebuilt = tf.Gemma4ForCausalLM(model.config)
    rebuilt.load_state_dict(model.state_dict())
    assert_close(outputs(rebuilt, ids), outputs(model, ids))


def test_another_tensor_with_an_entry_for_each_token_is_refused(tokenizer):
    class Routed(tf.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.model.register_buffer("experts", torch.zeros(config.vocab_size, 2))

    config = tf.LlamaConfig(**DECODER | {"intermediate_size": WORDS}, vocab_size=WORDS)
    before = state(model := Routed(config), tokenizer)
    with pytest.raises(SliceError, match=r"^model\.experts.*split_tokens"):
        hf.add_tokens(model, tokenizer, TOKENS)
    assert state(model, tokenizer) == before
    assert hf.add_tokens(tf.LlamaForCausalLM(config), tokenizer, ["<a>"]) == [WORDS]


def test_init_from_text_averages_each_table(tokenizer):
    model, stock = tiny("phi"), tiny("phi").state_dict()
    hf.add_tokens(model, tokenizer, TOKENS, init={"<c>": "w7 w9 w9", "<a>": "w4"})
    for key in ("model.embed_tokens.weight", "lm_head.weight", "lm_head.bias"):
        old = stock[key]
        expected = torch.stack([old[4], old.mean(0), old[[7, 9, 9]].mean(0)])
        assert_close(model.state_dict()[key][WORDS:], expected)


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist])
def test_init_from_a_tensor_is_for_the_embedding(convert, tokenizer):
    model, rows = tiny("llama-untied"), torch.randn(3, 16)
    mean = model.lm_head.weight.detach().mean(0)
    hf.add_tokens(model, tokenizer, TOKENS, init=convert(rows))
    assert torch.equal(model.model.embed_tokens.weight[WORDS:], rows)
    assert_close(model.lm_head.weight[-1].detach().clone(), mean)


@pytest.mark.parametrize("name", ["phi", "qwen-padded", "qwen-two-spare"])
def test_half_precision_rows_are_stored_in_fp32(name, tokenizer):
    model = tiny(name).bfloat16()
    ids = hf.add_tokens(model, tokenizer, TOKENS)
    hf.split_tokens(model, [4])
    hf.split_tokens(model, [5], name="narrow", dtype=torch.bfloat16)
    assert {p.dtype for p in snn.leaves(model, "new", "tokens").values()} == {torch.float32}
    assert {p.dtype for p in snn.leaves(model, "rest", "narrow").values()} == {torch.bfloat16}
    assert outputs(model, ids).dtype == model.dtype == torch.bfloat16


def test_new_regions_train_and_nothing_is_frozen(tokenizer):
    model = tiny("qwen-padded")
    model.model.embed_tokens.requires_grad_(False)
    hf.add_tokens(model, tokenizer, "<a>")
    hf.split_tokens(model, 7)
    frozen = [address for address, p in snn.leaves(model).items() if not p.requires_grad]
    assert frozen == ["model.embed_tokens.weight:rest"]


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor, lambda _: range(9, 4, -2)])
def test_split_tokens_keeps_the_function_and_the_order(kind):
    model, stock = tiny("phi"), tiny("phi")
    for _ in range(2):
        assert hf.split_tokens(model, kind([9, 7, 5])) == [9, 7, 5]
    assert torch.equal(snn.leaf(model, "lm_head.bias:tokens"), stock.lm_head.bias[[9, 7, 5]])
    assert_close(outputs(model, [5, 6, 9]), outputs(stock, [5, 6, 9]))


def test_a_wrapped_model(tokenizer):
    model = tiny("gpt2")
    assert hf.add_tokens(torch.nn.DataParallel(model), tokenizer, TOKENS[:1]) == [WORDS]
    assert outputs(model, [WORDS]).shape == (1, WORDS + 1)


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        (["<a>", "w5"], {}, "'w5'.*split_tokens"),
        (["<a>", "<a>"], {}, "twice"),
        ([], {}, "not empty"),
        (["<a>", ""], {}, "not empty"),
        ([7], {}, "strings"),
        ({"<a>", "<b>"}, {}, "no order"),
        (TOKENS, {"name": "rest"}, "reserved"),
        (TOKENS, {"name": "taken"}, "lm_head.weight.*already belongs"),
        (TOKENS, {"dtype": torch.float16}, "narrower"),
        (TOKENS, {"init": {"<z>": "w4"}}, "not being added"),
        (TOKENS, {"init": {"<a>": ""}}, "some text"),
        (TOKENS, {"init": torch.zeros(2, 16)}, r"\(3, 16\)"),
        (TOKENS, {"init": "w4"}, "dict of token to text"),
    ],
)
def test_add_tokens_refuses_with_nothing_changed(tokens, options, message, tokenizer):
    model = tiny("phi")
    snn.split(model, "lm_head.weight", {"taken": at[:2]})
    before = state(model, tokenizer)
    with pytest.raises(SliceError, match=message):
        hf.add_tokens(model, tokenizer, tokens, **options)
    assert state(model, tokenizer) == before


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([WORDS], "add_tokens"),
        (["w4"], "Pass tokenizer="),
        ([4.5], "integers"),
        ([4, 4], "duplicate"),
        ([], "empty"),
        ([1], "overlap"),
    ],
)
def test_split_tokens_refuses_with_nothing_changed(ids, message, tokenizer):
    model = tiny("phi")
    snn.split(model, "lm_head.weight", {"taken": at[:2]})
    before = state(model, tokenizer)
    with pytest.raises(SliceError, match=message):
        hf.split_tokens(model, ids)
    assert state(model, tokenizer) == before


def test_what_is_no_language_model_or_tokenizer(tokenizer):
    with pytest.raises(SliceError, match="expected a transformers model"):
        hf.add_tokens(torch.nn.Embedding(5, 2), tokenizer, TOKENS)
    with pytest.raises(SliceError, match="expected a transformers tokenizer"):
        hf.add_tokens(tiny("gpt2"), None, TOKENS)
    vision = tf.ViTModel(tf.ViTConfig(hidden_size=12, num_hidden_layers=1, image_size=16))
    with pytest.raises(SliceError, match="no one table"):
        hf.add_tokens(vision, tokenizer, TOKENS)


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['transformers'] = None; import slicenn.hf"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "slicenn[hf]" in result.stderr


def test_a_token_that_only_the_tokenizer_has_gets_a_remedy(tokenizer):
    model = tiny("gpt2")
    tokenizer.add_tokens(["<early>"])
    with pytest.raises(SliceError, match="a tokenizer that does not have them yet"):
        hf.split_tokens(model, tokenizer.convert_tokens_to_ids(["<early>"]))
