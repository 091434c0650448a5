"""TRL's trainers, fused experts and bags of embeddings, each through the real class.

`benchmarks.speed` times these workloads. This module prints the FLOPs of the trainers' steps:

python -m benchmarks.stack --device cuda
"""

import argparse
import copy
import functools
import tempfile

import torch
import transformers as tf
import trl
from datasets import Dataset, disable_progress_bars
from tabulate import tabulate
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

import slicenn.torch as snn
from benchmarks.workloads import ROWS, chosen_ids, sliced, training
from slicenn import at, hf

VOCABULARY = 152_000
TOKENS = 64  # in a trainer's step
SHARE = 0.023
BAG_ROWS, NEW_BAG_ROWS = 1_000_000, 1000


def small_decoder(tied):
    """Nearly all of it is its tables, so whatever they cost shows in full."""
    config = tf.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=512,
        num_attention_heads=2,
        num_hidden_layers=1,
        tie_word_embeddings=tied,
    )
    return tf.LlamaForCausalLM(config).requires_grad_(False)


def tokenizer_of(ids):
    """It reads each of these ids from its digits."""
    words = {"<end>": 0} | {str(token): token for token in ids if token}
    core = Tokenizer(models.WordLevel(words, unk_token="<end>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<end>", eos_token="<end>")


def trl_step(device, kind, tied):
    """`training_step` and AdamW, for the last 16 rows of each table."""
    disable_progress_bars()
    base, (rows, ids) = small_decoder(tied), chosen_ids(VOCABULARY, False, TOKENS)
    quarters = [" ".join(map(str, part.tolist())) + " " for part in ids.chunk(4)]
    example = {"text": "".join(quarters)}
    if kind == "DPO":
        example = dict(zip(["prompt", "chosen", "rejected"], quarters, strict=False))
    stock = getattr(trl, f"{kind}Trainer")

    def fresh():
        return copy.deepcopy(base).to(device)

    def with_rows():
        model = fresh()
        for path in ("model.embed_tokens", "lm_head"):
            snn.split(model, path, {"new": at[rows]})
        snn.train_only(model, "new")
        return model

    def step(cls, model, reference=None):
        arguments = getattr(trl, f"{kind}Config")(
            tempfile.gettempdir(),  # nothing is saved
            use_cpu=device.type == "cpu",
            bf16=False,
            dataloader_pin_memory=False,
            report_to=[],
        )
        trainer = cls(
            model,
            args=arguments,
            train_dataset=Dataset.from_list([example]),
            processing_class=tokenizer_of(ids.tolist()),
            **({"ref_model": reference} if kind == "DPO" and reference else {}),
        )
        trainer.current_gradient_accumulation_steps = 1
        batch = next(iter(trainer.get_train_dataloader()))
        trainer.create_optimizer()

        def run():
            trainer.training_step(model, dict(batch))
            trainer.optimizer.step()
            trainer.optimizer.zero_grad()

        return run

    def floor():
        model = fresh()
        twin = copy.deepcopy(model, {id(p): p for p in model.parameters()})  # it costs no memory
        model.enable_input_require_grads()
        return step(stock, model, twin)

    methods = {"floor": floor, "slicenn": lambda: step(hf.with_regions(stock), with_rows())}
    if kind == "SFT":  # the stock DPO trainer would also hold a second model
        methods["stock trainer"] = lambda: step(stock, with_rows())
    return methods


def experts(device, way, tokens, trains=True):
    """Mixtral's block with its router: 16 experts of 1,024 by 512, and two for each token."""
    config = tf.MixtralConfig(
        hidden_size=1024, intermediate_size=512, num_local_experts=16, experts_implementation=way
    )
    base = MixtralSparseMoeBlock(config).requires_grad_(False)
    for parameter in base.parameters():
        nn.init.normal_(parameter, std=0.02)
    x, grad = torch.randn(2, 1, tokens, 1024, device=device)

    def build(chooses):
        block = copy.deepcopy(base).to(device)
        if chooses:
            snn.choose(block, "experts", share=SHARE)

        def backward():
            block(x.detach().requires_grad_()).backward(grad)

        if not trains:
            return torch.no_grad()(lambda: block(x))
        return training(block, backward) if chooses else backward

    return {"floor": lambda: build(False), "slicenn": lambda: build(True)}


def bag(device, sparse):
    """512 bags of 32 ids, one in sixteen of them new. SGD is the cheapest step for a mask."""
    first_new = BAG_ROWS - NEW_BAG_ROWS
    ids = torch.randint(first_new, (512 * 32,), device=device)
    ids[::16] = torch.randint(first_new, BAG_ROWS, ids[::16].shape, device=device)
    offsets, grad = torch.arange(0, len(ids), 32, device=device), torch.randn(512, 64).to(device)
    values = torch.randn(BAG_ROWS, 64)

    def table(rows=BAG_ROWS):
        own = values[:rows].to(device, copy=True)
        return nn.EmbeddingBag.from_pretrained(own, freeze=False, sparse=sparse)

    def step(layer, ids, mask=lambda: None):
        optimizer = torch.optim.SGD([p for p in layer.parameters() if p.requires_grad], lr=1e-3)

        def run():
            layer(ids, offsets).backward(grad)
            mask()
            optimizer.step()
            optimizer.zero_grad()

        return run

    def with_mask():
        layer = table()

        def mask():
            found = layer.weight.grad
            if sparse:
                found._values().mul_((found._indices()[0] >= first_new)[:, None])
            else:
                found[:first_new] = 0

        return step(layer, ids, mask)

    return {
        "floor": lambda: step(table(NEW_BAG_ROWS), ids % NEW_BAG_ROWS),
        "slicenn": lambda: step(sliced(table(), "", at[first_new:]), ids),
        "masked gradient": with_mask,
    }


TRAINERS = {
    f"TRL {kind}, {'tied' if tied else 'untied'}": functools.partial(trl_step, kind=kind, tied=tied)
    for kind in ("SFT", "DPO")
    for tied in (True, False)
}
# `batched_mm` copies an expert for each token, so it serves only a few.
_TOKENS = {"grouped_mm": 512, "batched_mm": 8, "eager": 512}
WORKLOADS = {
    **TRAINERS,
    **{f"experts, {w}": functools.partial(experts, way=w, tokens=n) for w, n in _TOKENS.items()},
    **{
        f"experts, {way}, one token": functools.partial(experts, way=way, tokens=1, trains=False)
        for way in _TOKENS
    },
    "bag, sparse": functools.partial(bag, sparse=True),
    "bag, dense": functools.partial(bag, sparse=False),
}


def flops(step):
    """torch's counter has no formula for `addmm_`, which TRL's head uses."""
    formulas = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        step()
    return counter.get_total_flops()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    device, table = parser.parse_args().device, []
    for name, workload in TRAINERS.items():
        floor, *others = (flops(build()) for build in workload(device).values())
        table.append([name, floor / 1e9, *(count / floor for count in others)])
    headers = [f"FLOPs, {ROWS} rows", "Floor (G)", "slicenn", "Stock trainer"]
    print(tabulate(table, headers, "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
