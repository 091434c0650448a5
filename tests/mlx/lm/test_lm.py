"""Tokens in mlx-lm's models."""

import copy
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import mlx_lm
import numpy as np
import pytest
import torch
from mlx_lm.models import gpt2, phi
from mlx_lm.tuner.trainer import TrainingArgs, train
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import dequantize_model, get_total_parameters, save
from transformers import AutoModelForCausalLM, AutoTokenizer

import slicenn.hf
import slicenn.mlx as snn
import slicenn.torch
from slicenn.mlx import SliceError, lm
from tests.contract.backends import MLX, TORCH, assert_close
from tests.mlx import tiny
from tests.mlx.helpers import close, random, same

TOKENS, TEXT = ["<one>", "<two>", "<three>"], "a<two>b<one><three>"
IDS = [257, 258, 259]
KINDS = {
    "tied": {},
    "untied": {"tied": False},
    "padded": {"tied": False, "spare": 7},
    "partly padded": {"spare": 2},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: tiny.make(tmp_path_factory.mktemp("llama"), **KINDS[kind]) for kind in KINDS}


@pytest.fixture(params=KINDS)
def folder(request, folders):
    return folders[request.param]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tokens.safetensors"


def logits(model, tokenizer, text=TEXT):
    ids = [tokenizer.encode(text)]
    if isinstance(model, nn.Module):
        return MLX.numpy(model(mx.array(ids)))
    return TORCH.numpy(model(torch.tensor(ids)).logits)


def transformers_load(folder):
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def trained_in_mlx(folder):
    model, tokenizer = mlx_lm.load(folder)
    lm.add_tokens(model, tokenizer, TOKENS)
    snn.train_only(model, "new")
    ids = mx.array([tokenizer.encode(TEXT)])
    loss = lambda m: nn.losses.cross_entropy(m(ids[:, :-1]), ids[:, 1:]).mean()  # noqa: E731
    MLX.train(model, optim.Adam(0.05), loss, 2)
    return model, tokenizer


def trained_in_transformers(folder):
    model, tokenizer = transformers_load(folder)
    slicenn.hf.add_tokens(model, tokenizer, TOKENS)
    slicenn.torch.train_only(model, "new")
    ids = torch.tensor([tokenizer.encode(TEXT)])
    TORCH.train(model, TORCH.optimizer(model, "Adam", 0.05), lambda m: m(ids, labels=ids).loss, 2)
    return model, tokenizer


@pytest.mark.parametrize("quantized", [False, True])
def test_adding_tokens_changes_no_old_logit(folder, quantized):
    model, tokenizer = mlx_lm.load(folder)
    if quantized:
        nn.quantize(model)
    before, size = logits(model, tokenizer, "abc"), model.args.vocab_size
    mean = model.model.embed_tokens(mx.arange(size)).mean(0)
    assert lm.add_tokens(model, tokenizer, TOKENS) == IDS
    after = logits(model, tokenizer, "abc")
    assert_close(after[..., :257], before[..., :257])
    assert after.shape[-1] == model.args.vocab_size == model.model.vocab_size == max(size, 260)
    assert tokenizer.encode("<three><one>") == [259, 257]
    close(model.model.embed_tokens(mx.array(IDS)), mx.stack([mean] * 3))
    assert len(snn.leaves(model, "new")) == (1 if model.args.tie_word_embeddings else 2)


def test_init(folders):
    model, tokenizer = mlx_lm.load(folders["untied"])
    tables, text = [model.model.embed_tokens.weight, model.lm_head.weight], tokenizer.encode("xy")
    lm.add_tokens(model, tokenizer, TOKENS[:2], init={"<two>": "xy"})
    for rows, table in zip(snn.leaves(model, "new").values(), tables, strict=True):
        close(rows, mx.stack([table.mean(0), table[text].mean(0)]))
    lm.add_tokens(model, tokenizer, TOKENS[2:], name="later", init=random(1, 64))
    same(model.model.embed_tokens(mx.array([259])), random(1, 64))


def test_half_precision_rows_are_stored_in_fp32(folders):
    model, tokenizer = mlx_lm.load(folders["tied"])
    model.set_dtype(mx.bfloat16)
    lm.add_tokens(model, tokenizer, TOKENS)
    lm.split_tokens(model, mx.array([9, 4]))
    lm.split_tokens(model, range(2), name="half", dtype=mx.bfloat16)
    dtypes = [snn.leaf(model, name).dtype for name in ("new", "tokens", "half")]
    assert dtypes == [mx.float32, mx.float32, mx.bfloat16]
    assert model(mx.array([IDS])).dtype == mx.bfloat16


def test_other_architectures(folders):
    args = gpt2.ModelArgs("gpt2", 257, 8, 2, 1, 257, 1e-5, 257)  # as many positions as tokens
    model = gpt2.Model(args)
    lm.add_tokens(model, AutoTokenizer.from_pretrained(folders["tied"]), TOKENS)
    assert list(snn.leaves(model, "new")) == ["model.wte.weight:new"]
    sizes = {"hidden_size": 20, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = phi.Model(
        phi.ModelArgs(vocab_size=257, num_hidden_layers=1, intermediate_size=8, **sizes)
    )
    lm.add_tokens(model, AutoTokenizer.from_pretrained(folders["tied"]), TOKENS)
    assert "lm_head.bias:new" in snn.leaves(model, "new")
    assert model(mx.array([IDS])).shape == (1, 3, 260)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("already has 'a'.*split_tokens", lambda m, t: lm.add_tokens(m, t, ["<one>", "a"])),
        ("init has shape", lambda m, t: lm.add_tokens(m, t, TOKENS, init=mx.zeros((2, 64)))),
        ("not being added", lambda m, t: lm.add_tokens(m, t, TOKENS, init={"<four>": "x"})),
        ("narrower", lambda m, t: lm.add_tokens(m, t, TOKENS, dtype=mx.float16)),
        ("reserved", lambda m, t: lm.add_tokens(m, t, TOKENS, name="rest")),
        ("id 257 is out of range", lambda m, t: lm.split_tokens(m, [1, 257])),
        ("has no embedding", lambda m, t: lm.add_tokens(m.lm_head, t, TOKENS)),
        ("expected a transformers tokenizer", lambda m, t: lm.add_tokens(m, None, TOKENS)),
    ],
)
def test_a_refusal_changes_neither_model_nor_tokenizer(folders, message, call):
    model, tokenizer = mlx_lm.load(folders["untied"])
    before = MLX.everything(model)
    with pytest.raises(SliceError, match=message):
        call(model, tokenizer)
    assert (MLX.everything(model), len(tokenizer.get_vocab()), model.args.vocab_size) == (
        before,
        257,
        257,
    )


def test_a_head_under_an_unknown_name_is_not_left_behind():
    model = nn.Module()
    model.embed_tokens, model.project = nn.Embedding(9, 4), nn.Linear(4, 9)
    with pytest.raises(SliceError, match=r"project\.weight: cannot tell whether this is the head"):
        lm.split_tokens(model, [1])


def test_beside_lora(folders):
    config = {"rank": 2, "scale": 1.0, "dropout": 0.0, "keys": ["self_attn.q_proj", "lm_head"]}
    model, tokenizer = mlx_lm.load(folders["untied"])
    lm.add_tokens(model, tokenizer, TOKENS)
    model.freeze()
    linear_to_lora_layers(model, 1, config)
    snn.unfreeze(model, "new")
    ids = mx.array([IDS])
    assert len(MLX.gradients(model, lambda m: m(ids).sum())) == 2 + 4
    with pytest.raises(SliceError, match=r"lm_head\.linear\.weight: it has a LoRA adapter"):
        lm.add_tokens(model, tokenizer, ["<four>"], name="more")


def test_mlx_lm_can_count_a_split_quantized_model_but_not_drop_its_rows(folders):
    model, tokenizer = mlx_lm.load(folders["untied"])
    nn.quantize(model)
    before = get_total_parameters(model)
    lm.split_tokens(model, [3])
    lm.add_tokens(model, tokenizer, TOKENS)
    assert get_total_parameters(model) == before + 2 * 3 * 64
    with pytest.raises((SliceError, TypeError), match=r"partly packed|Outline"):
        dequantize_model(model)


def test_a_model_that_mlx_lm_saved_unmerged_is_refused_but_not_lost(folders, tmp_path):
    model, tokenizer = trained_in_mlx(folders["untied"])
    expected = logits(model, tokenizer)
    save(
        tmp_path,
        folders["untied"],
        model,
        tokenizer,
        mlx_lm.utils.load_config(Path(folders["untied"])),
    )
    with pytest.raises(SliceError, match="Split the model as it was when saved"):
        mlx_lm.load(str(tmp_path))
    model, tokenizer = mlx_lm.load(folders["untied"])
    lm.add_tokens(model, tokenizer, TOKENS)
    assert_close(logits(model.load_weights(tmp_path / "model.safetensors"), tokenizer), expected, 0)


def test_the_trainer_teaches_a_token_and_generation_prints_it(uncompiled, folders, tmp_path):
    model, tokenizer = mlx_lm.load(folders["untied"])
    nn.quantize(model)
    lm.add_tokens(model, tokenizer, TOKENS)
    snn.train_only(model, "new")
    before, data = snn.snapshot(model), [(tokenizer.encode("ab<two><one>"), 0)]
    args = TrainingArgs(batch_size=1, iters=20, max_seq_length=4, adapter_file=tmp_path / "a")
    train(model, snn.optimizer(model, {"new": optim.Adam(0.02)}), data, args=args)
    assert set(before.moved()) == set(snn.leaves(model, "new"))
    assert mlx_lm.generate(model, tokenizer, "ab", max_tokens=2) == "<two><one>"


def test_the_trainers_compiled_step_on_packed_rows(tmp_path):
    model = MLX.model(
        lambda m, ids: m.embed_tokens.as_linear(m.embed_tokens(ids)),
        embed_tokens=nn.QuantizedEmbedding(8, 64),
    )
    lm.split_tokens(model, [5, 2])
    twin, ids = copy.deepcopy(model), [1, 5, 2, 7]
    args = TrainingArgs(batch_size=1, iters=3, max_seq_length=4, adapter_file=tmp_path / "a")
    train(model, snn.optimizer(model, {"tokens": optim.SGD(0.5)}), [(ids, 0)], args=args)
    x, y = mx.array(ids[:-1]), mx.array(ids[1:])
    MLX.train(twin, optim.SGD(0.5), lambda m: nn.losses.cross_entropy(m(x), y).mean(), 3)
    close(snn.leaf(model, "tokens"), snn.leaf(twin, "tokens"))


@pytest.mark.parametrize("requantize", [None, False, True])
def test_stock_mlx_lm_opens_a_merged_model(folders, tmp_path, requantize):
    model, tokenizer, config = mlx_lm.load(folders["untied"], return_config=True)
    if requantize is not None:
        nn.quantize(model)
        config["quantization"] = {"group_size": 64, "bits": 4}
    lm.add_tokens(model, tokenizer, TOKENS, init=random(3, 64) / 10)
    unmerged = logits(model, tokenizer)
    snn.merge(model, requantize=requantize)
    merged = logits(model, tokenizer)
    save(
        tmp_path,
        folders["untied"],
        model,
        tokenizer,
        config | {"vocab_size": model.args.vocab_size},
    )
    assert_close(logits(*mlx_lm.load(str(tmp_path))), merged, 0)
    if not requantize:
        assert_close(merged, unmerged, 1e-4)


def test_stock_mlx_lm_opens_what_transformers_saved_in_bf16(folder, tmp_path):
    model, tokenizer = transformers_load(folder)
    slicenn.hf.add_tokens(model.bfloat16(), tokenizer, TOKENS, init=torch.randn(3, 64) / 10)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    served, words = mlx_lm.load(str(tmp_path))
    served.set_dtype(mx.float32)
    plain, _ = transformers_load(tmp_path)
    assert torch.equal(plain.model.embed_tokens.weight[IDS], model.model.embed_tokens.weight[IDS])
    assert_close(logits(served, words), logits(plain.float(), tokenizer), 1e-4)


def test_tokens_from_transformers(folder, file):
    source = trained_in_transformers(folder)
    slicenn.hf.save_tokens(*source, file)
    model, tokenizer = mlx_lm.load(folder)
    assert lm.load_tokens(model, tokenizer, file) == IDS
    assert_close(logits(model, tokenizer), logits(*source), 1e-4)
    packed, tokenizer = mlx_lm.load(folder)
    nn.quantize(packed)
    lm.load_tokens(packed, tokenizer, str(file))
    same(packed.model.embed_tokens(mx.array(IDS)), model.model.embed_tokens(mx.array(IDS)))
    assert snn.leaf(packed, "*embed_tokens.weight:rest").dtype == mx.uint32
    assert np.corrcoef(logits(packed, tokenizer).ravel(), logits(*source).ravel())[0, 1] > 0.9


def test_tokens_to_transformers(folder, file):
    source = trained_in_mlx(folder)
    lm.save_tokens(*source, file)
    model, tokenizer = transformers_load(folder)
    assert slicenn.hf.load_tokens(model, tokenizer, file) == IDS
    assert_close(logits(model, tokenizer), logits(*source), 1e-4)
    assert file.stat().st_size < 8000


def test_files_trained_apart_combine(folders, file):
    source, source_tokenizer = trained_in_mlx(folders["tied"])
    lm.save_tokens(source, source_tokenizer, file)
    model, tokenizer = mlx_lm.load(folders["tied"])
    lm.add_tokens(model, tokenizer, ["<other>"])
    with pytest.raises(SliceError, match="Pass name="):
        lm.load_tokens(model, tokenizer, file)
    assert lm.load_tokens(model, tokenizer, file, name="second") == [258, 259, 260]
    same(
        model.model.embed_tokens(mx.array(tokenizer.encode("".join(TOKENS)))),
        snn.leaf(source, "new"),
    )
    detokenizer = tokenizer.detokenizer
    detokenizer.add_token(260)
    assert detokenizer.text == "<three>"


def test_saving_after_a_merge_raises(folders, file):
    model, tokenizer = trained_in_mlx(folders["padded"])
    snn.merge(model)
    with pytest.raises(SliceError, match="before merge"):
        lm.save_tokens(model, tokenizer, file)
    assert not file.exists()
