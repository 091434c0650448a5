"""New tokens under TRL's fused head: the stock trainer's results, at the frozen model's cost."""

import copy

import pytest
import torch
import transformers as tf
import trl
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from trl.models.activation_offloading import _get_unique_tensor_key

import slicenn.torch as snn
from slicenn import at
from tests.hf.trainer.test_trl import make
from tests.hf.trainers import padding_tokenizer
from tests.torch.kernels.test_costs import Allocations

ROWS, WIDTH = 40_000, 64  # more than one of TRL's chunks
TRAINED = [5, 39_999, 24, 12]
HAS_FUSED_HEAD = hasattr(trl.trainer.utils, "add_fused_lm_head")


def language_model(family="Llama", rows=ROWS, **options):
    torch.manual_seed(0)
    config = getattr(tf, f"{family}Config")(
        vocab_size=rows,
        hidden_size=WIDTH,
        intermediate_size=16,
        head_dim=8,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_hidden_layers=1,
        initializer_range=0.2,
        pad_token_id=None,
        **options,
    )
    return getattr(tf, f"{family}ForCausalLM")(config).requires_grad_(False)


def tables(model):
    return list(dict.fromkeys([model.get_input_embeddings().weight, model.lm_head.weight]))


def with_rows(stock, trained=TRAINED):
    model = copy.deepcopy(stock)
    for path in ("model.embed_tokens", "lm_head"):
        snn.split(model, path, {"new": at[trained]})
    snn.train_only(model, "new")
    return model


def one_step(trainer):
    """Runs a step on the first batch, and returns its loss and metrics."""
    tf.set_seed(0)
    trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1
    batch = next(iter(trainer.get_train_dataloader()))
    loss = trainer.training_step(trainer.model, batch, None)
    metrics = trainer._metrics["train"]
    return {"loss": float(loss)} | {k: float(v[-1]) for k, v in metrics.items() if "time" not in k}


@pytest.mark.parametrize(
    ("kind", "family", "settings", "options"),
    [
        ("SFT", "Llama", {"tie_word_embeddings": True}, {}),
        ("SFT", "Llama", {}, {"bf16": True}),
        ("SFT", "Phi", {}, {}),  # its head has a bias
        ("SFT", "Gemma2", {"final_logit_softcapping": 2.0}, {}),
        ("SFT", "Cohere", {"logit_scale": 0.5}, {}),
        ("DPO", "Llama", {}, {}),
        ("KTO", "Llama", {}, {}),
        ("GRPO", "Llama", {}, {"temperature": 0.7, "beta": 0.0}),
    ],
)
def test_losses_metrics_and_gradients_are_the_stock_trainers(
    kind, family, settings, options, tmp_path
):
    trained, stock = [5, 24, 12], language_model(family, 32, **settings)
    model, reference = with_rows(stock, trained), copy.deepcopy(stock)
    for parameter in [*tables(stock), stock.lm_head.bias]:
        if parameter is not None:
            parameter.requires_grad_()
    keywords = {"ref_model": reference} if kind in ("DPO", "KTO") else {}
    ours = make(kind, model, padding_tokenizer(), tmp_path, **options)
    theirs = make(
        kind, stock, padding_tokenizer(), tmp_path, ours=False, keywords=keywords, **options
    )
    for trainer in (ours, theirs):
        trainer.model = trainer.accelerator.prepare_model(trainer.model)
    tolerance = 0.02 if options.get("bf16") else 1e-4
    assert_close(one_step(ours), one_step(theirs), atol=tolerance, rtol=tolerance)
    grads = [leaf.grad for leaf in snn.leaves(model, "*.weight:new").values()]
    assert grads[-1].abs().max() > 1e-3
    expected = [table.grad[trained] for table in tables(stock)]
    assert_close(grads, expected, atol=tolerance / 10, rtol=tolerance)


class WithEntropy(trl.SFTTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        if not HAS_FUSED_HEAD:
            logits = model(inputs["input_ids"]).logits
            return torch.distributions.Categorical(logits=logits).entropy().mean()
        outputs = model(**inputs, fused_lm_head=True)
        return outputs.loss - outputs.entropy.mean()


def test_the_entropy_has_its_gradient_too(tmp_path, monkeypatch):
    monkeypatch.setattr(trl, "SFTTrainer", WithEntropy)
    stock = language_model(rows=32)
    model = with_rows(stock, [5, 24])
    stock.lm_head.requires_grad_()
    one_step(make("SFT", model, padding_tokenizer(), tmp_path))
    one_step(make("SFT", stock, padding_tokenizer(), tmp_path, ours=False))
    assert_close(snn.leaf(model, "lm_head.weight:new").grad, stock.lm_head.weight.grad[[5, 24]])


def cost(trainer):
    """The FLOPs of a step, and how many tensors it makes that are like a chunk of the table."""
    formulas = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter, Allocations() as seen:
        one_step(trainer)
    sizes = {rows * WIDTH for rows in (ROWS, 32_768, ROWS - 32_768)}
    return counter.get_total_flops(), sum(size in sizes for size in seen.sizes)


@pytest.mark.parametrize("tied", [False, True])
def test_new_tokens_cost_what_the_frozen_model_does(tied, tmp_path):
    frozen = language_model(tie_word_embeddings=tied)
    model = with_rows(frozen)
    frozen.enable_input_require_grads()
    floor, _ = cost(make("SFT", frozen, padding_tokenizer(), tmp_path, ours=False))
    flops, copies = cost(make("SFT", model, padding_tokenizer(), tmp_path))
    assert (flops <= 1.01 * floor, copies) == (True, 0)
    # The step leaves TRL as it was. All that its own head adds is one gradient of the table.
    _, copies = cost(make("SFT", model, padding_tokenizer(), tmp_path, ours=False))
    assert copies == HAS_FUSED_HEAD


@pytest.mark.parametrize("ours", [False, True])
def test_activation_offloading_leaves_the_table_where_it_is(ours, tmp_path):
    """TRL's offloader needs an accelerator. These hooks ask what it asks of each saved tensor."""

    def pack(tensor):
        _get_unique_tensor_key(tensor)
        assert tensor.shape != (ROWS, WIDTH) or isinstance(tensor, torch.nn.Parameter)
        return tensor

    model = with_rows(language_model(tie_word_embeddings=True))
    trainer = make("SFT", model, padding_tokenizer(), tmp_path, ours=ours)
    expected = cost(trainer), snn.leaf(model, "new").grad
    model.zero_grad()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        assert_close((cost(trainer), snn.leaf(model, "new").grad), expected)


def test_the_reference_computes_no_metrics(tmp_path):
    """They would cost several passes over the logits, and TRL's own reference has none."""
    frozen = language_model(rows=32)
    model, counts = with_rows(frozen, [5, 24]), []
    for keywords in ({}, {"ref_model": frozen}):
        trainer = make("DPO", model, padding_tokenizer(), tmp_path, keywords=keywords)
        with Allocations() as seen:
            one_step(trainer)
        counts.append(seen.operations.count("amax"))
    assert counts[0] == counts[1]
