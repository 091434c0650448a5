"""`save_tokens` and `load_tokens`."""

import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, at, hf
from tests.hf.models import DECODER, TOKENS, WORDS, outputs, state, tiny, tiny_tokenizer, train


def saved(name, tokens, file, *, also=(), dtype=torch.float32):
    """A model whose added tokens were trained and written to `file`."""
    model, tokenizer = tiny(name).to(dtype), tiny_tokenizer()
    ids = hf.add_tokens(model, tokenizer, tokens)
    snn.train_only(model, "new", *also)
    train(model, [4, *ids, 5])
    hf.save_tokens(model, tokenizer, file)
    return model


def rows(model, ids):
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return [layer.weight.detach()[ids].clone() for layer in layers]


@pytest.mark.parametrize("name", ["gpt2", "phi", "bart", "qwen-padded", "qwen-two-spare"])
@pytest.mark.parametrize("count", [1, 3])
def test_two_files_trained_apart_load_into_one_model(name, count, tmp_path):
    first = saved(name, TOKENS[:count], tmp_path / "first")
    second = saved(name, ["<x>", "<y>"], tmp_path / "second")
    model, tokenizer = tiny(name), tiny_tokenizer()
    ours = hf.load_tokens(model, tokenizer, tmp_path / "first")
    before = state(model, tokenizer)
    with pytest.raises(SliceError, match="Pass name="):
        hf.load_tokens(model, tokenizer, tmp_path / "second")
    assert state(model, tokenizer) == before

    theirs = hf.load_tokens(model, tokenizer, str(tmp_path / "second"), name="other")
    assert theirs == tokenizer.encode("<x> <y>") == [WORDS + count, WORDS + count + 1]
    assert_close(rows(model, ours), rows(first, ours), rtol=0, atol=0)
    assert_close(rows(model, theirs), rows(second, [WORDS, WORDS + 1]), rtol=0, atol=0)

    snn.train_only(model, "new", "other")
    hf.save_tokens(model, tokenizer, tmp_path / "both")
    again = tiny(name)
    assert hf.load_tokens(again, tiny_tokenizer(), tmp_path / "both") == ours + theirs
    assert torch.equal(outputs(again, ours + theirs), outputs(model, ours + theirs))


def test_files_of_existing_tokens_combine(tmp_path):
    model, tokenizer = tiny("phi"), tiny_tokenizer()
    for name, ids in {"one": [9, 4], "two": [30]}.items():
        other = tiny("phi")
        hf.split_tokens(other, ids)
        snn.train_only(other, "tokens")
        train(other, [*ids, 7])
        hf.save_tokens(other, tokenizer, tmp_path / name)
        assert hf.load_tokens(model, tokenizer, tmp_path / name, name=name) == ids
        assert_close(rows(model, ids), rows(other, ids), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["phi", "qwen-padded", "qwen-two-spare"])
def test_rows_go_by_string(name, file):
    trained = saved(name, TOKENS, file)
    model, tokenizer = tiny(name), tiny_tokenizer()
    tokenizer.add_tokens(["<c>", "<a>"])
    ids = hf.load_tokens(model, tokenizer, file)
    assert ids == tokenizer.encode("<a> <b> <c>") == [WORDS + 1, WORDS + 2, WORDS]
    assert_close(rows(model, ids), rows(trained, [WORDS, WORDS + 1, WORDS + 2]), rtol=0, atol=0)


def test_one_region_of_several_loads_alone(tokenizer, file):
    model = tiny("phi")
    hf.add_tokens(model, tokenizer, ["<a>"], name="first")
    ids = hf.add_tokens(model, tokenizer, ["<b>"], name="second", init={"<b>": "w9"})
    hf.save_tokens(model, tokenizer, file, "second")
    stock, fresh = tiny("phi"), tiny_tokenizer()
    assert hf.load_tokens(stock, fresh, file) == [WORDS]
    assert fresh.get_added_vocab() == {"<b>": WORDS}
    assert_close(rows(stock, [WORDS]), rows(model, ids), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["phi", "qwen-padded", "qwen-two-spare"])
def test_old_rows_that_trained_are_kept_even_once_frozen(name, tokenizer, file):
    model = tiny(name)
    ids = hf.add_tokens(model, tokenizer, TOKENS)
    snn.train_only(model, "new", "rest")
    train(model, [4, *ids], lr=1e-6)
    snn.freeze(model, "rest")
    hf.save_tokens(model, tokenizer, file)
    stock = tiny(name)
    hf.load_tokens(stock, tiny_tokenizer(), file)
    assert not torch.equal(stock.lm_head.weight[:WORDS], tiny(name).lm_head.weight[:WORDS])
    assert_close(stock.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_saved_old_rows_leave_other_added_tokens_alone(tmp_path):
    first = saved("qwen-padded", TOKENS, tmp_path / "first")
    second = saved("qwen-padded", ["<x>"], tmp_path / "second", also=["rest"])
    model, tokenizer = tiny("qwen-padded"), tiny_tokenizer()
    ids = hf.load_tokens(model, tokenizer, tmp_path / "first")
    hf.load_tokens(model, tokenizer, tmp_path / "second", name="other")
    assert_close(rows(model, ids), rows(first, ids), rtol=0, atol=0)
    assert_close(rows(model, slice(WORDS)), rows(second, slice(WORDS)), rtol=0, atol=0)


def test_tokens_added_by_resizing_load_onto_the_stock_model(tokenizer, file):
    model = tiny("phi")
    tokenizer.add_tokens(TOKENS)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    hf.split_tokens(model, tokenizer.convert_tokens_to_ids(TOKENS))
    hf.save_tokens(model, tokenizer, file, "tokens")
    stock = tiny("phi")
    hf.load_tokens(stock, tiny_tokenizer(), file)
    assert_close(stock.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_tables_are_found_by_role(file):
    trained = saved("phi", TOKENS, file)
    body = tiny("phi").model
    ids = hf.load_tokens(body, tokenizer := tiny_tokenizer(), file)
    assert torch.equal(body.embed_tokens.weight, trained.model.embed_tokens.weight)

    hf.save_tokens(body, tokenizer, file, "new")
    whole = tiny("phi")
    mean = whole.lm_head.weight.detach().mean(0)
    assert hf.load_tokens(whole, tiny_tokenizer(), file) == ids
    assert_close(rows(whole, ids), [rows(trained, ids)[0], mean.expand(3, -1)])


def load_rows(model, file):
    with pytest.warns(UserWarning, match="Use load_tokens"):
        snn.load_regions(model, file)


def test_other_regions_come_along(tokenizer, file):
    model = tiny("gpt2")
    ids = hf.add_tokens(model, tokenizer, TOKENS)
    snn.split(model, "*.c_attn", {"q": at[:, :16]})
    snn.split(model, "transformer.wte", {"corner": at[:5, :2]})
    snn.train_only(model, "new", "q", "corner", "*.ln_f")
    train(model, [4, *ids])
    hf.save_tokens(model, tokenizer, file)
    for load in (load_rows, lambda m, f: hf.load_tokens(m, tiny_tokenizer(), f)):
        load(stock := tiny("gpt2"), file)
        assert_close(stock.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_load_regions_reads_tokens_that_straddle_the_end(file):
    model, stock = saved("qwen-two-spare", TOKENS, file), tiny("qwen-two-spare")
    load_rows(stock, file)
    assert_close(stock.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_loading_again_is_in_place(file):
    saved("qwen-two-spare", TOKENS, file)
    model, tokenizer = tiny("qwen-two-spare"), tiny_tokenizer()
    hf.load_tokens(model, tokenizer, file)
    before = state(model, tokenizer)
    snn.leaf(model, "lm_head:new").data.zero_()
    hf.load_tokens(model, tokenizer, file)
    assert state(model, tokenizer) == before


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.bfloat16, torch.bfloat16),
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.float16),
    ],
)
def test_rows_lose_no_bits_between_precisions(source, target, file):
    trained, model = saved("phi", TOKENS, file, dtype=source), tiny("phi").to(target)
    hf.load_tokens(model, tiny_tokenizer(), file)
    assert_close(snn.leaves(model, "new"), snn.leaves(trained, "new"), rtol=0, atol=0)


def test_a_special_token_stays_special(file):
    saved("gpt2", [tf.AddedToken("<end>", special=True, lstrip=True), "<a>"], file)
    ids = hf.load_tokens(tiny("gpt2"), tokenizer := tiny_tokenizer(), file)
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<a>"
    assert tokenizer.added_tokens_decoder[ids[0]].lstrip


def test_refusals_leave_model_and_tokenizer_alone(tmp_path, file):
    trained = saved("llama-untied", TOKENS, file)
    (tmp_path / "cut").write_bytes(file.read_bytes()[:-9])
    snn.save_regions(trained, tmp_path / "plain")
    narrow = tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER | {"hidden_size": 8}, vocab_size=WORDS))
    for model, source, message in [
        (tiny("llama-untied", seed=1), file, "check_base=False"),
        (narrow, file, "its shape is"),
        (tiny("llama"), file, "does not tie"),
        (tiny("llama-untied"), tmp_path / "cut", "cut short"),
        (tiny("llama-untied"), tmp_path / "plain", "load_regions"),
    ]:
        before = state(model, tokenizer := tiny_tokenizer())
        with pytest.raises(SliceError, match=message):
            hf.load_tokens(model, tokenizer, source)
        assert state(model, tokenizer) == before
    ids = hf.load_tokens(other := tiny("llama-untied", seed=1), tokenizer, file, check_base=False)
    assert_close(rows(other, ids), rows(trained, ids), rtol=0, atol=0)


def test_saving_with_the_wrong_tokenizer(file):
    model = saved("gpt2", TOKENS, file)
    with pytest.raises(SliceError, match="no token for its saved rows"):
        hf.save_tokens(model, tiny_tokenizer(), file)


def test_saving_tokens_that_were_merged_into_spare_rows_raises(tokenizer, file):
    model = tiny("qwen-padded")
    hf.add_tokens(model, tokenizer, TOKENS)
    hf.save_tokens(model, tokenizer, file)
    before = file.read_bytes()
    snn.merge(model)
    with pytest.raises(SliceError, match="before merge"):
        hf.save_tokens(model, tokenizer, file)
    assert file.read_bytes() == before
