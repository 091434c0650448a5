"""The whole workflow on each architecture, against the stock model."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import slicenn.torch as snn
from slicenn import SliceError, hf
from tests.hf.models import (
    ARCHITECTURES,
    TOKENS,
    WORDS,
    loss_on,
    outputs,
    state,
    tiny,
    tiny_tokenizer,
    train,
)

OLD = [5, 9, 17, 4]
MIXED = [5, WORDS, 9, WORDS + 2, WORDS + 1]
everywhere = pytest.mark.parametrize("name", ARCHITECTURES)


class TableCopies(TorchDispatchMode):
    """Lists the operations that allocate a table's worth of memory: a copy, or its gradient."""

    def __init__(self, model):
        super().__init__()
        self.rows, self.width = model.get_input_embeddings().weight.shape
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dim() == 2 and not func.is_view:
            short, long = sorted(result.shape)
            if short == self.width and self.rows - 3 <= long <= self.rows and not result.is_meta:
                self.found.append(func)
        return result


def trained(name, tokenizer):
    model = tiny(name)
    hf.add_tokens(model, tokenizer, TOKENS)
    snn.train_only(model, "new")
    train(model, MIXED)
    return model


@everywhere
def test_old_tokens_keep_their_logits_and_new_ones_train(name, tokenizer):
    model, stock = tiny(name), tiny(name)
    assert hf.add_tokens(model, tokenizer, TOKENS) == [WORDS, WORDS + 1, WORDS + 2]
    assert tokenizer.encode("w5 <a> w9 <c> <b>") == MIXED
    size = max(stock.config.vocab_size, WORDS + 3)
    assert model.config.vocab_size == model.get_input_embeddings().num_embeddings == size
    snn.train_only(model, "new")
    before = {address: p.detach().clone() for address, p in snn.leaves(model).items()}
    losses = train(model, MIXED)

    assert losses[-1] < losses[0]
    moved = {a for a, p in snn.leaves(model).items() if not torch.equal(p, before[a])}
    # Untied, BART never reads `shared`, nor BERT its spare bias.
    unused = {"model.shared.weight:new", "cls.predictions.bias:new"} if "untied" in name else set()
    assert moved - unused == set(snn.leaves(model, "new")) - unused
    assert_close(outputs(model, OLD)[:, :WORDS], outputs(stock, OLD)[:, :WORDS])
    if model.can_generate():
        prompt, options = torch.tensor([MIXED]), {"max_new_tokens": 2, "do_sample": False}
        options["sequence_bias"] = [[[WORDS + 1], 100.0]]
        assert WORDS + 1 in model.generate(prompt, **options)[0, -2:]


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "mobilebert"])
def test_a_step_neither_copies_a_table_nor_makes_its_gradient(name, tokenizer):
    model = trained(name, tokenizer)
    with TableCopies(model) as tuned:
        loss_on(model, MIXED).backward()
    snn.merge(model)
    with TableCopies(model) as merged:
        loss_on(model, MIXED).backward()
    assert merged.found
    assert not tuned.found


@everywhere
def test_a_file_turns_the_stock_model_into_the_trained_one(name, tokenizer, file):
    model = trained(name, tokenizer)
    hf.save_tokens(model, tokenizer, file)
    stock, fresh = tiny(name), tiny_tokenizer()
    assert hf.load_tokens(stock, fresh, file) == [WORDS, WORDS + 1, WORDS + 2]
    assert fresh.get_vocab() == tokenizer.get_vocab()
    assert stock.config.to_dict() == model.config.to_dict()
    assert_close(stock.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(outputs(stock, MIXED), outputs(model, MIXED))


@everywhere
def test_save_pretrained_gives_a_plain_model_with_its_ties(name, tokenizer, tmp_path):
    model = trained(name, tokenizer)
    model.tie_weights()
    model.save_pretrained(tmp_path)
    plain, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_close(outputs(plain, MIXED), outputs(model, MIXED))
    assert len(list(plain.parameters())) == len(list(tiny(name).parameters()))
    assert type(plain.get_input_embeddings()) is type(tiny(name).get_input_embeddings())


@everywhere
def test_tie_weights_keeps_the_leaves(name, tokenizer):
    model = trained(name, tokenizer)
    before = state(model, tokenizer)
    model.tie_weights()
    assert state(model, tokenizer) == before


# MobileBERT's own override replaces half of its head before it reaches the embedding.
@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "mobilebert"])
@pytest.mark.parametrize("size", [WORDS - 5, WORDS + 20])
def test_resizing_is_refused_before_any_change(name, size, tokenizer):
    model = trained(name, tokenizer)
    before = state(model, tokenizer)
    with pytest.raises(SliceError, match="add_tokens"):
        model.resize_token_embeddings(size)
    assert state(model, tokenizer) == before


@pytest.mark.parametrize("name", ["gpt2", "llama-untied", "bert"])
def test_resizing_to_the_same_size_unfreezes_nothing(name, tokenizer):
    model = trained(name, tokenizer)
    before = state(model, tokenizer)
    model.resize_token_embeddings(len(tokenizer))
    assert state(model, tokenizer) == before


@pytest.mark.parametrize(
    ("name", "auto", "size"),
    [
        ("distilbert/distilgpt2", AutoModelForCausalLM, 50260),
        ("google-t5/t5-small", AutoModelForSeq2SeqLM, 32128),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", AutoModelForCausalLM, 49155),
    ],
)
def test_pretrained_models(name, auto, size, file):
    model = auto.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    old, words = tokenizer.encode("The cat sat"), len(tokenizer)
    expected = outputs(model, old)[:, :words]
    ids = hf.add_tokens(model, tokenizer, TOKENS, init={"<a>": " cat"})
    assert ids == [words, words + 1, words + 2]
    assert model.config.vocab_size == size
    snn.train_only(model, "new")
    mixed = tokenizer.encode("The<a> sat on<b><c>")
    assert set(ids) < set(mixed)
    with TableCopies(model) as copies:
        losses = train(model, mixed, steps=2, lr=1e-3)
    assert losses[1] < losses[0]
    assert not copies.found
    assert_close(outputs(model, old)[:, :words], expected, rtol=1e-4, atol=1e-4)
    options = {"max_new_tokens": 1, "do_sample": False, "sequence_bias": [[[ids[1]], 1e3]]}
    assert tokenizer.decode(model.generate(torch.tensor([mixed]), **options)[0, -1]) == "<b>"

    hf.save_tokens(model, tokenizer, file)
    assert file.stat().st_size < 16_000
    stock = auto.from_pretrained(name, dtype=torch.float32)
    assert hf.load_tokens(stock, AutoTokenizer.from_pretrained(name), file) == ids
    assert torch.equal(outputs(stock, mixed), outputs(model, mixed))
