"""`train_tokens`."""

import contextlib
import copy
import math
import tracemalloc
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as tf

import slicenn.torch as snn
from slicenn import SliceError, hf
from slicenn._core.tokenizer.pieces import backend_without
from slicenn.hf._evaluation.scores import bits_per_byte
from slicenn.hf._teaching.distillation import align_pieces
from slicenn.hf._teaching.passages import cut, select
from tests.hf.models import ARCHITECTURES, COMMON
from tests.hf.vocabularies import ENGLISH, GERMAN, encode, pair

KINDS = ARCHITECTURES | {"encoder": ("BertModel", COMMON)}
UNSEEN = "Die Sängerin läuft nicht über die Brücke, und der Müller wohnt in Köln"


def stock(name="llama", kind="gpt2", **options):
    tokenizer, (class_name, settings) = pair(kind)[1], KINDS[name]
    cls = getattr(tf, class_name)
    config = cls.config_class(**settings | options | {"vocab_size": len(tokenizer)})
    torch.manual_seed(0)  # `pair` draws numbers only on its first call in a process
    return cls(config).eval(), tokenizer


def extended(*arguments, **options):
    model, tokenizer = stock(*arguments, **options)
    hf.extend_vocabulary(model, tokenizer, GERMAN, 12)
    return model, tokenizer


def rows(model):
    return torch.cat([leaf.detach().flatten() for leaf in snn.leaves(model, "new").values()])


@torch.no_grad()
def states(model, tokenizer, text):
    body = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    return body(input_ids=torch.tensor([tokenizer.encode(text)])).last_hidden_state[0]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("llama", "gpt2"),
        ("llama-untied", "llama"),
        ("gpt2", "qwen"),
        ("phi", "metaspace"),
        ("bert", "cased"),
        ("encoder", "uncased"),
        ("t5", "t5"),
        ("bart", "gpt2"),
        ("clip", "clip"),
    ],
)
def test_every_leaf_of_the_region_trains_and_nothing_else(name, kind):
    model, tokenizer = extended(name, kind)
    before = snn.snapshot(model)
    hf.train_tokens(model, tokenizer, GERMAN, steps=3)
    assert set(before.moved()) == set(snn.leaves(model, "new"))


@pytest.mark.parametrize("name", ["llama", "llama-untied"])
def test_a_decoder_reads_a_token_as_it_read_its_pieces(name):
    model, tokenizer = stock(name)
    wanted = states(model, tokenizer, "\nin Köln")[-1]
    hf.add_tokens(model, tokenizer, [" Köln"])

    def error():
        return ((states(model, tokenizer, "\nin Köln")[-1] - wanted).norm() / wanted.norm()).item()

    before = error()
    hf.train_tokens(model, tokenizer, GERMAN)
    assert error() < before / 3


def test_an_encoder_embeds_unseen_text_nearer_to_where_it_was():
    model, tokenizer = stock("encoder", "uncased")
    wanted = states(model, tokenizer, UNSEEN).mean(0)
    hf.add_tokens(model, tokenizer, ["wohnt", "nicht", "sangerin"])

    def distance():
        return 1 - F.cosine_similarity(states(model, tokenizer, UNSEEN).mean(0), wanted, 0).item()

    before = distance()
    hf.train_tokens(model, tokenizer, GERMAN)
    assert distance() < before * 0.7


def test_a_decoder_learns_to_write_the_tokens_and_kept_texts_hold_them_back():
    def trained(writes_its_own=True, **options):
        """How much of the German loss is left, and the new tokens' probability in English."""
        model, tokenizer = extended("gpt2", initializer_range=0.3, tie_word_embeddings=False)
        model.transformer.ln_f.bias.data.normal_()  # real models' states share a direction too
        before = bits_per_byte(model, tokenizer, GERMAN)
        with mock.patch.object(model, "can_generate", lambda: writes_its_own):
            hf.train_tokens(model, tokenizer, GERMAN, steps=50, **options)
        logits = model(torch.tensor([encode(tokenizer, " ".join(ENGLISH))])).logits
        chance = logits.softmax(-1)[..., -12:].sum(-1).mean().item()
        return bits_per_byte(model, tokenizer, GERMAN) / before, chance

    left, unchecked = trained(writes_its_own=False)
    assert left < 0.95
    assert trained(writes_its_own=False, keep=ENGLISH)[1] < unchecked * 0.7
    assert trained()[1] < unchecked * 0.7


@pytest.mark.parametrize(("name", "kind"), [("llama", "gpt2"), ("t5", "t5")])
def test_a_short_run_moves_the_rows_little(name, kind):
    def moved(steps):
        model, tokenizer = extended(name, kind)
        start = rows(model)
        hf.train_tokens(model, tokenizer, GERMAN, steps=steps)
        return ((rows(model) - start).std() / start.std()).item()

    assert moved(2) < min(0.03, moved(10) / 5)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_flags_modes_gradients_and_the_global_generator_are_left_alone(mode):
    model, tokenizer = extended()
    snn.freeze(model, "new", "model.norm")
    model.train().model.norm.eval()
    gradient = snn.leaf(model, "rest").grad = torch.ones_like(snn.leaf(model, "rest"))

    def state():
        flags = [(p.requires_grad, p.grad is None) for p in model.parameters()]
        return flags, [m.training for m in model.modules()], torch.get_rng_state().tolist()

    before, start = state(), rows(model)
    with mode():
        hf.train_tokens(model, tokenizer, GERMAN, steps=2)
    assert state() == before and gradient.eq(1).all()
    assert not torch.equal(rows(model), start)


def test_the_result_follows_the_seed_and_not_the_order_of_the_texts():
    model, tokenizer = extended("gpt2")

    def trained(texts, **options):
        twin = copy.deepcopy(model).train()  # it has dropout
        hf.train_tokens(twin, tokenizer, texts, steps=3, **options)
        return rows(twin)

    assert torch.equal(trained(GERMAN), trained(iter(GERMAN[::-1] * 2)))
    assert not torch.equal(trained(GERMAN), trained(GERMAN, seed=1))


def test_the_default_rate_follows_the_scale_of_the_table():
    def moved(scale, **options):
        model, tokenizer = extended(initializer_range=scale)
        start = rows(model)
        hf.train_tokens(model, tokenizer, GERMAN, steps=2, **options)
        return (rows(model) - start).norm().item()

    assert moved(1.0) / moved(0.01) == pytest.approx(100, rel=0.5)
    assert moved(1.0, lr=1e-3) / moved(0.01, lr=1e-3) == pytest.approx(1, rel=0.5)


def test_a_half_precision_model_with_an_adapter_trains_one_of_two_regions():
    model, tokenizer = extended()
    hf.add_tokens(model.bfloat16(), tokenizer, ["Brücke"], name="bridge")
    model = peft.get_peft_model(model, peft.LoraConfig())
    before = snn.snapshot(model)
    hf.train_tokens(model, tokenizer, GERMAN, name="bridge", steps=2)
    assert set(before.moved()) == set(snn.leaves(model, "bridge"))


def test_a_text_may_be_longer_than_the_model_reads():
    model, tokenizer = extended("gpt2", n_positions=24)
    start = rows(model)
    hf.train_tokens(model, tokenizer, " ".join(GERMAN * 20) + "ü" * 999, steps=3)
    assert not torch.equal(rows(model), start)


def test_it_warns_of_tokens_that_the_texts_lack():
    model, tokenizer = stock()
    hf.add_tokens(model, tokenizer, ["Köln", "<absent>"])
    with pytest.warns(UserWarning, match="never use '<absent>', so") as caught:
        hf.train_tokens(model, tokenizer, GERMAN, steps=1)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "news"}, "Did you mean 'new'"),
        ({"texts": []}, "texts is empty"),
        ({"texts": "german.txt"}, "the name of a file"),
        ({"texts": ["12 times"]}, "none of the new tokens"),
        ({"keep": [b"bytes"]}, "keep holds a bytes"),
        ({"steps": 0}, "steps is 0"),
        ({"steps": 2.5}, "steps is 2.5"),
        ({"batch_tokens": 0}, "batch_tokens is 0"),
        ({"lr": math.nan}, "lr is nan"),
        ({"lr": 1e38, "steps": 40}, "not finite"),
        ({"tokenizer": "gpt2"}, "lacks the tokens"),
        ({"tokenizer": "python"}, "written in Python"),
    ],
)
def test_a_refusal_changes_nothing(options, message):
    model, tokenizer = extended("gpt2")
    if "tokenizer" in options:
        options = {"tokenizer": pair(options["tokenizer"])[1]}
    start = rows(model)
    with pytest.raises(SliceError, match=message):
        hf.train_tokens(model, **{"tokenizer": tokenizer, "texts": GERMAN} | options)
    assert torch.equal(rows(model), start)
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("last_only", [True, False])
def test_tokens_pair_with_the_pieces_that_spelled_them(last_only):
    model, tokenizer = stock("encoder", "uncased")
    pieces = len(encode(tokenizer, "nicht"))
    ids = hf.add_tokens(model, tokenizer, ["nicht", "水"])
    new, old = (backend_without(tokenizer, i).encode("in nicht 水 [SEP]") for i in ((), ids))
    weights = align_pieces([new], [old], tokenizer.unk_token_id, last_only)[0]
    word = [1 + pieces] if last_only else list(range(2, 2 + pieces))
    partners = [row.nonzero().flatten().tolist() for row in weights]
    assert pieces > 1 and partners == [[0], [1], word, [], [3 + pieces], [4 + pieces]]
    assert weights.sum(1).tolist() == pytest.approx([1, 1, 1, 0, 1, 1])


def test_a_rare_token_keeps_its_passages_and_memory_does_not_follow_the_text():
    model, tokenizer = stock()
    ids = hf.add_tokens(model, tokenizer, ["<often>", "<once>"])
    backend = backend_without(tokenizer, ())

    def chosen(count):
        lines = (f"{n} <once>" if n == 7 else f"{n} <often>" for n in range(count))
        tracemalloc.start()
        passages = select(backend, cut(lines), ids).with_new
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(passages) == 101 and "7 <once>" in [p.text for p in passages]
        return peak

    assert chosen(20_000) < 1.5 * chosen(4_000)
