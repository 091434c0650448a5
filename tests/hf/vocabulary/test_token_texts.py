"""An added token encodes to its id and decodes to its text, on each kind of tokenizer."""

import pickle
import time

import pytest
import tokenizers
import torch
import transformers as tf
from tokenizers import Tokenizer, models
from torch.testing import assert_close

from slicenn import SliceError, hf
from tests.hf.models import state, tiny
from tests.hf.vocabularies import ENGLISH, GERMAN, KINDS, encode, pair, reopened

TEXTS = ["müller", "çà", "привет", "日本語", "🙂", "new york", "<tool>", "größe.(x)", "ǆ²", "\n\t"]
rebuilds_its_steps = pytest.mark.skipif(
    tf.__version__.startswith("4."), reason="there every class reads the saved decoder"
)


def refused(kind, tokens, message):
    before = state(*(both := pair(kind)))
    with pytest.raises(SliceError, match=message):
        hf.add_tokens(*both, tokens)
    assert state(*both) == before
    assert type(both[1]) is type(pair(kind)[1])


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "clip"])
def test_tokens_round_trip_when_added_loaded_and_reopened(kind, file, tmp_path):
    model, tokenizer = pair(kind)
    # An uncased tokenizer would take the accents off, as it does for any word.
    accents = [tf.AddedToken(t, normalized=False) if kind == "uncased" else t for t in TEXTS[:2]]
    texts = [t for t in TEXTS if kind not in ("uncased", "unigram") or t not in ("größe.(x)", "ǆ²")]
    ids = hf.add_tokens(model, tokenizer, accents + texts[2:])
    hf.save_tokens(model, tokenizer, file, "new")
    hf.load_tokens(*(loaded := pair(kind)), file)
    stock = pair(kind)[1]
    for each in (
        tokenizer,
        loaded[1],
        reopened(tokenizer, tmp_path),
        pickle.loads(pickle.dumps(tokenizer)),
    ):
        assert [encode(each, text) for text in texts] == [[number] for number in ids]
        assert [each.decode([number]) for number in ids] == texts
        for line in ENGLISH + GERMAN:
            assert dict(each(line)) == dict(stock(line)) or kind == "uncased"
            assert each.decode(encode(stock, line)) == stock.decode(encode(stock, line))


def test_an_accent_in_gpt2(tmp_path):
    tokenizer = tf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=4, n_layer=1, n_head=1))
    assert hf.add_tokens(model, tokenizer, ["Müller"]) == [50257]
    assert hf.add_tokens(model, tokenizer, ["Größe"], name="later") == [50258]
    model.save_pretrained(tmp_path)
    text = "Herr Müller übt in Größe ü"
    for each in (tokenizer, reopened(tokenizer, tmp_path)):
        assert {50257, 50258} < set(each.encode(text))
        assert each.decode(each.encode(text)) == text


@rebuilds_its_steps
def test_a_class_that_would_lose_the_mended_decoder_is_told(file, tmp_path):
    model, tokenizer = pair("clip")
    with pytest.warns(UserWarning, match="'müller'.*load_tokens") as caught:
        ids = hf.add_tokens(model, tokenizer, ["müller"])
    assert caught[0].filename == __file__
    assert type(tokenizer) is tf.CLIPTokenizer
    assert tokenizer.decode(ids) == "müller"
    hf.save_tokens(model, tokenizer, file, "new")
    with pytest.warns(UserWarning, match="'müller'"):
        hf.load_tokens(pair("clip")[0], again := reopened(tokenizer, tmp_path), file)
    assert again.decode(ids) == "müller"


@rebuilds_its_steps
def test_the_class_changes_only_for_a_token_that_needs_it():
    hf.add_tokens(*(both := pair("gpt2")), ["<tool>", "日本語", " Müller"])
    assert type(both[1]) is tf.GPT2Tokenizer
    hf.add_tokens(*both, ["Größe"], name="later")
    assert type(both[1]) is tf.TokenizersBackend


@pytest.mark.parametrize(
    ("kind", "word"),
    [
        ("uncased", "Paris"),
        ("uncased", "pàris"),
        ("gpt2", " Paris"),
        ("llama", "Paris"),
        ("unigram", "Paris"),
    ],
)
def test_a_token_may_not_take_a_trained_word(kind, word):
    (number,) = encode(pair(kind)[1], word)
    refused(kind, ["<a>", word], f"away from its trained id {number}.*split_tokens")


def test_a_cased_token_can_stand_beside_the_uncased_word():
    model, tokenizer = pair("uncased")
    old = encode(tokenizer, "paris")
    ids = hf.add_tokens(model, tokenizer, [tf.AddedToken("Paris", normalized=False)])
    assert encode(tokenizer, "Paris paris") == ids + old


def test_an_uncased_tokenizer_finds_a_token_in_any_case_and_every_id_has_a_text():
    model, tokenizer = pair("uncased")
    ids = hf.add_tokens(model, tokenizer, ["COVID", "<tool>", "<TOOL>"])
    assert encode(tokenizer, "covid <tool> <TOOL> Covid") == [*ids, ids[0]]


@pytest.mark.parametrize(("kind", "part"), [("gpt2", "Berlin"), ("cased", "erlin")])
def test_a_token_inside_trained_words_is_told(kind, part):
    with pytest.warns(UserWarning, match="inside.*Berlin.*single_word"):
        hf.add_tokens(*pair(kind), [part[:-1] if part in pair(kind)[1].get_vocab() else part])


def test_a_token_that_cannot_round_trip_is_refused():
    refused("llama", ["<a>", "a▁b"], "'a▁b' would decode to 'a b'")
    refused("gpt2", ["é"], "spelling of other bytes.*extend_vocabulary")
    refused("gpt2", ["caf\udce9"], "not valid Unicode")


@pytest.mark.skipif(tokenizers.__version__.startswith("0.22"), reason="it decodes the spelling")
def test_a_token_that_the_normalizer_garbles_is_refused():
    refused("cased", [tf.AddedToken("日本語", normalized=True)], "normalized=False")


@pytest.mark.parametrize("kind", ["gpt2", "uncased", "python"])
def test_a_special_token_is_listed(kind, file, tmp_path):
    model, tokenizer = pair(kind)
    expected = [*tokenizer.all_special_tokens, "<end>"]
    hf.add_tokens(model, tokenizer, [tf.AddedToken("<end>", special=True), "<a>"])
    hf.save_tokens(model, tokenizer, file, "new")
    loaded = pair(kind)
    for _ in range(2):
        hf.load_tokens(*loaded, file)
    assert tokenizer.all_special_tokens == loaded[1].all_special_tokens == expected
    if kind != "python":
        assert "<end>" in reopened(tokenizer, tmp_path).all_special_tokens


def test_a_hole_in_the_ids_is_named():
    vocabulary = {f"w{i}": i for i in range(50) if i != 20}
    inner = Tokenizer(models.WordLevel(vocabulary, unk_token="w3"))
    with pytest.raises(SliceError, match="ids skip 20"):
        hf.add_tokens(tiny("gpt2"), tf.PreTrainedTokenizerFast(tokenizer_object=inner), ["<a>"])


def test_a_duplicate_among_many_is_found_quickly(tokenizer):
    model, start = tiny("gpt2"), time.process_time()
    with pytest.raises(SliceError, match="'<29999>' is listed twice"):
        hf.add_tokens(model, tokenizer, [f"<{i}>" for i in [*range(30_000), 29_999]])
    assert time.process_time() - start < 2  # comparing every pair takes ten times as long


@pytest.mark.parametrize("kind", KINDS)
def test_rows_start_from_their_pieces(kind):
    (model, tokenizer), (stock, old) = pair(kind), pair(kind)
    texts = ["foxdog", "the lazy"]
    ids = hf.add_tokens(model, tokenizer, texts, init="pieces")
    for key in ("model.embed_tokens.weight", "lm_head.weight"):
        rows = [stock.state_dict()[key][encode(old, text)].mean(0) for text in texts]
        assert_close(model.state_dict()[key][ids], torch.stack(rows))


def test_tokens_that_the_tokenizer_got_first_get_their_rows():
    (model, tokenizer), (stock, old) = pair("gpt2"), pair("gpt2")
    size = len(tokenizer)
    tokenizer.add_tokens(["<a>", "<b>", "<c>"])
    ids = hf.add_tokens(model, tokenizer, ["<c>", "<d>", "<a>"], init="pieces")
    assert ids == encode(tokenizer, "<c><d><a>") == [size + 2, size + 3, size]
    table = stock.lm_head.weight.detach()
    rows = [table[encode(old, text)].mean(0) for text in ("<a>", "<c>", "<d>")]
    rows.insert(1, table.mean(0))
    assert_close(model.state_dict()["lm_head.weight"][size:], torch.stack(rows))
