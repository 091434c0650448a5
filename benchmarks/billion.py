"""Workloads for a GPU: a Llama of 1.2 billion parameters in bf16, with random weights."""

import copy
import functools

import peft
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import slicenn.torch as snn
from benchmarks.shares import SHARE
from benchmarks.workloads import training

CONFIG = LlamaConfig(
    vocab_size=128_256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)
NEW_ROWS = list(range(CONFIG.vocab_size - 16, CONFIG.vocab_size))


def with_chosen(model):
    snn.choose(model, share=SHARE)
    snn.train_only(model, "chosen")
    return model


def with_rows(model):
    snn.split(model, "model.embed_tokens", {"new": NEW_ROWS}, dtype=torch.float32)
    snn.train_only(model, "new")
    return model


def with_peft(config):
    return lambda model: peft.get_peft_model(model, copy.deepcopy(config))


# Each of these trains about 22 million numbers.
SHARES = {
    "slicenn": with_chosen,
    "LoRA": with_peft(peft.LoraConfig(r=32, target_modules="all-linear")),
    "PaCA": with_peft(peft.PacaConfig(r=60, target_modules="all-linear")),
}
TOKENS = {
    "slicenn": with_rows,
    "PEFT tokens": with_peft(peft.TrainableTokensConfig(token_indices=NEW_ROWS)),
}


def frozen(device):
    with device:
        model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
    return model.requires_grad_(False)


def step(device, tokens, methods):
    ids = torch.randint(CONFIG.vocab_size, (tokens // 512, 512), device=device)
    ids[:, :16] = torch.tensor(NEW_ROWS)

    def backward(model, **inputs):
        model(**inputs, labels=ids, use_cache=False).loss.backward()

    def floor():
        model = frozen(device).train()
        embed = model.get_input_embeddings()
        return lambda: backward(model, inputs_embeds=embed(ids).requires_grad_())

    def trained(prepare):
        model = prepare(frozen(device)).train()
        return training(model, lambda: backward(model, input_ids=ids), fused=True)

    return {"floor": floor} | {name: functools.partial(trained, m) for name, m in methods.items()}


def generate(device, batch):
    ids = torch.randint(3, CONFIG.vocab_size, (batch, 8), device=device)
    options = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}

    def decoding(prepare):
        model = prepare(frozen(device)).eval()
        return lambda: model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)

    methods = {"floor": lambda model: model} | SHARES
    return {name: functools.partial(decoding, prepare) for name, prepare in methods.items()}


WORKLOADS = {
    "billion, step on 8192": functools.partial(step, tokens=8192, methods=SHARES),
    "billion, step on 512": functools.partial(step, tokens=512, methods=SHARES),
    "billion, 16 rows on 8192": functools.partial(step, tokens=8192, methods=TOKENS),
    "billion, generate, batch 8": functools.partial(generate, batch=8),
}
