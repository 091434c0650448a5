"""Finding untrained tokens, and giving existing tokens a fresh start."""

import copy

import numpy as np
import pytest
import torch
import transformers as tf
from torch.testing import assert_close
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

import slicenn.torch as snn
from slicenn import SliceError, at, hf
from tests.hf.models import DECODER, outputs, state, tiny, tiny_tokenizer, train
from tests.hf.vocabularies import pair

ROWS, WIDTH = 1500, 128
PLANTED = [7, 400, 401, 1499]
MANY = list(range(600, 640))


def pretrained(tied=True, rows=ROWS):
    """As after training: each row has a part that all share, one of its topic, and its own."""
    sizes = DECODER | {"hidden_size": WIDTH, "vocab_size": rows}
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**sizes, tie_word_embeddings=tied))
    for table in tables(model):
        topics = torch.randn(60, WIDTH)[torch.arange(rows) % 60]
        table.copy_(0.06 * (torch.randn(WIDTH) + topics + torch.randn(rows, WIDTH)))
    return model.eval()


def tables(model):
    return model.model.embed_tokens.weight.data, model.lm_head.weight.data


def noise(ids, scale):
    return scale * torch.randn(len(ids), WIDTH)


def found(model):
    return hf.untrained_tokens(model, tiny_tokenizer(ROWS))


KINDS = {
    "zero": lambda table: (PLANTED, noise(PLANTED, 0)),
    "near zero": lambda table: ([7], 1e-3 * table[[7]]),
    "random and short": lambda table: (PLANTED, noise(PLANTED, 0.02)),
    "random": lambda table: (PLANTED, noise(PLANTED, 0.1)),
    "coinciding": lambda table: (PLANTED, table[7] + noise(PLANTED, 0.003)),
    "a pair": lambda table: ([7, 1499], table[7] + noise([7, 1499], 0.003)),
    "a loose crowd": lambda table: (MANY, table[600] + noise(MANY, 0.013)),
    "the mean": lambda table: ([7], table.mean(0, keepdim=True)),
    "not a number": lambda table: ([7], noise([7], torch.nan)),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("where", ["tied", "embedding", "head"])
def test_planted_rows_are_found_and_no_others(kind, where):
    model = pretrained(tied=where == "tied")
    table = tables(model)[where == "head"]
    ids, table[ids] = KINDS[kind](table)
    assert found(model) == ids


def test_trained_rows_that_are_close_or_short_are_not_found():
    model = pretrained()
    table, _ = tables(model)
    table[MANY] = table[600] + noise(MANY, 0.012).cumsum(0)  # a chain, as years form
    table[20:30] = table[20] + noise(range(10), 0.013)  # a family, as digits do
    table[40] *= 0.4
    assert found(model) == []


def test_a_model_that_is_all_random_has_none_that_stand_out():
    assert hf.untrained_tokens(tiny("llama-untied"), tiny_tokenizer()) == [0]  # the padding's zeros


def test_the_row_that_a_new_token_was_copied_from_is_not_found():
    model, tokenizer = pretrained(), tiny_tokenizer(ROWS)
    tables(model)[0][900] = tables(model)[0][8]
    ids = hf.add_tokens(model, tokenizer, ["<a>", "<b>"], init={"<a>": "w9"})
    snn.leaf(model, "new").data += noise(ids, 1e-3)
    assert hf.untrained_tokens(model, tokenizer) == [900, *ids]


def test_spare_rows_are_no_tokens_but_show_where_untrained_rows_lie():
    model = pretrained(rows=ROWS + 4)
    table, ids = tables(model)[0], [7, *range(ROWS, ROWS + 4)]
    table[ids] = table[7] + noise(ids, 0.003)
    assert found(model) == [7]


def test_a_first_token_need_not_be_written_nor_a_last_one_read():
    model, tokenizer = pretrained(tied=False), tiny_tokenizer(ROWS)
    tokenizer.bos_token, tokenizer.eos_token = "w1", "w2"
    embedding, head = tables(model)
    head[1] = embedding[2] = 0
    assert hf.untrained_tokens(model, tokenizer) == []
    head[2] = embedding[1] = 0
    assert hf.untrained_tokens(model, tokenizer) == [1, 2]


def in_four_bits(model):
    config = IntxWeightOnlyConfig(torch.int4, PerGroup(32))
    quantize_(model, config, lambda _, path: path.endswith(("embed_tokens", "lm_head")))


FORMS = {
    "bf16": lambda model: model.bfloat16(),
    "fp16": lambda model: model.half(),
    "rows": lambda model: hf.split_tokens(model, [400, 3]),
    "overlay": lambda model: snn.split(model, "lm_head", {"a": at[[400, 3]]}, overlay=True),
    "columns": lambda model: snn.split(model, "lm_head", {"a": at[:, :5]}),
    "four bits": in_four_bits,
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_a_table_is_read_and_left_alone(form):
    model = pretrained(tied=False)
    embedding, head = tables(model)
    embedding[[7, 1499]], head[[400, 401]] = 0, head[400] + noise([400, 401], 1e-4)
    FORMS[form](model)
    before = outputs(model, PLANTED), [(n, id(p)) for n, p in model.named_parameters()]
    assert found(model) == PLANTED
    assert torch.equal(outputs(model, PLANTED), before[0])
    assert [(n, id(p)) for n, p in model.named_parameters()] == before[1]


def test_a_model_without_values_is_refused(tokenizer):
    with pytest.raises(SliceError, match="meta device"):
        hf.untrained_tokens(tiny("llama").to("meta"), tokenizer)


def test_the_known_tokens_of_a_real_model():
    model = tf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = tf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    ids = hf.untrained_tokens(model, tokenizer)
    assert set(range(177, 188)) <= set(ids)  # bytes that UTF-8 never has
    assert len(ids) < 70
    # The first 256 tokens are bytes. Its tokenizer learned the most frequent others next.
    assert not [i for i in ids if 256 <= i < 20_000 or tokenizer.decode(i) in "\n !az09"]


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("overlay", [False, True])
def test_a_repair_starts_from_the_trained_rows_and_can_be_saved_and_undone(tied, overlay, file):
    stock, tokenizer, ids = pretrained(tied), tiny_tokenizer(ROWS), MANY[::-1]
    for table in tables(stock):
        table[ids] = 1 + noise(ids, 1e-3)
    model, expected = copy.deepcopy(stock), copy.deepcopy(stock)
    for table in tables(expected):
        table[ids] = torch.cat([table[:600], table[640:]]).mean(0)
    if overlay:
        snn.split(model, "lm_head", {"other": at[[3]]}, overlay=True)
    text = [5, 600, 639]

    assert hf.split_tokens(model, ids, init="mean") == ids
    assert_close(outputs(model, text), outputs(expected, text))
    with snn.disabled(model):
        assert_close(outputs(model, text), outputs(stock, text))
    snn.train_only(model, "tokens")
    train(model, text, steps=1)
    hf.save_tokens(model, tokenizer, file)
    loaded = copy.deepcopy(stock)
    hf.load_tokens(loaded, tokenizer, file)
    assert_close(outputs(loaded, text), outputs(model, text))
    for each in (model, loaded):
        snn.unload(each)
        assert_close(each.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["bert-untied", "mobilebert"])
def test_the_mean_reaches_every_table(name, tokenizer):
    model = tiny(name)
    model.get_input_embeddings().weight.data[0] = 0
    expected = {key: values.clone() for key, values in model.state_dict().items()}
    for values in expected.values():
        if 50 in values.shape:
            by_token = values.movedim(values.shape.index(50), 0)
            by_token[[9, 5]] = by_token[1:].mean(0)  # the first row is untrained
    hf.split_tokens(model, [9, 5], init="mean")
    assert_close(model.state_dict(), expected)


def test_texts_and_tensors_set_only_the_rows_that_they_give(tokenizer):
    model, expected, values = tiny("llama-untied"), tiny("llama-untied"), torch.randn(2, 16)
    for table in tables(expected):
        table[5] = table[[7, 8]].mean(0)
    tables(expected)[0][[12, 11]] = values
    assert hf.split_tokens(model, ["w9", 5], tokenizer=tokenizer, init={"w5": "w7 w8"}) == [9, 5]
    hf.split_tokens(model, [12, 11], name="more", init=values)
    assert_close(model.state_dict(), expected.state_dict())


def test_pieces_spell_a_token_without_it():
    model, tokenizer = pair("gpt2")
    vocabulary, stock = tokenizer.get_vocab(), model.lm_head.weight.detach().clone()
    word = next(t for t in sorted(vocabulary) if len(t) == 2 and t[0] == "Ġ" and t[1].isascii())
    (number,) = hf.split_tokens(model, [f" {word[1]}"], tokenizer=tokenizer, init="pieces")
    assert number == vocabulary[word]
    assert_close(model.lm_head.weight[number], stock[[vocabulary[c] for c in word]].mean(0))
    with pytest.raises(SliceError, match="no other tokens spell 'a'"):
        hf.split_tokens(model, "a", tokenizer=tokenizer, name="more", init="pieces")


@pytest.mark.parametrize("tokens", [("w9", "w5"), np.array(["w9", "w5"]), [tf.AddedToken("w9"), 5]])
def test_strings_in_any_spelling(tokens, tokenizer):
    assert hf.split_tokens(tiny("gpt2"), tokens, tokenizer=tokenizer) == [9, 5]


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        (["w5"], {"tokenizer": None}, "'w5' needs a tokenizer"),
        ([5], {"tokenizer": None, "init": "pieces"}, "needs a tokenizer"),
        (["w5 w6"], {}, r"not one token: it encodes to \['w5', 'w6'\]"),
        (["unknown"], {}, "not one token"),
        (["w5", 5], {}, "duplicate"),
        ({"w5"}, {}, "no order"),
        ([5], {"init": "median"}, 'Give "mean", "pieces"'),
        ([5], {"init": torch.ones(3)}, r"shape \(3,\)"),
        ([5], {"init": {"w6": "w7"}}, "not among the tokens"),
        ([5], {"init": {"w5": ""}}, "some text"),
    ],
)
def test_a_refusal_changes_nothing(tokens, options, message, tokenizer):
    model, tokenizer.unk_token = tiny("llama-untied"), "w3"
    before = state(model, tokenizer)
    with pytest.raises(SliceError, match=message):
        hf.split_tokens(model, tokens, **{"tokenizer": tokenizer} | options)
    assert state(model, tokenizer) == before
