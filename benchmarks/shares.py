"""Workloads that train 2.3% of every linear layer of a model, beside PEFT with as many numbers."""

import copy
import functools
import tempfile

import peft
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM

import slicenn.torch as snn
from benchmarks.workloads import LLAMA, smollm, training

SHARE = 0.023
PEERS = {
    "LoRA": lambda: peft.LoraConfig(r=8, target_modules="all-linear"),
    "PaCA": lambda: peft.PacaConfig(r=16, target_modules="all-linear"),
    "SHiRA": lambda: peft.ShiraConfig(r=8, target_modules="all-linear"),
}


def six_layers():
    return LlamaForCausalLM(LlamaConfig(vocab_size=512, num_hidden_layers=6, **LLAMA))


def loader(base, device, storage):
    """A function that gives a fresh, frozen copy of `base`."""
    if storage != "NF4":
        dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[storage]
        return lambda: copy.deepcopy(base).to(device, dtype).requires_grad_(False)
    folder = tempfile.TemporaryDirectory()
    base.save_pretrained(folder.name)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return lambda: AutoModelForCausalLM.from_pretrained(
        folder.name, quantization_config=config, device_map=device
    ).requires_grad_(False)


def adapted(fresh, unit, peers):
    """For each method, a function that gives a model that is ready to train."""

    def with_slicenn():
        model = fresh()
        snn.choose(model, share=SHARE, unit=unit)
        snn.train_only(model, "chosen")
        return model

    others = {name: lambda name=name: peft.get_peft_model(fresh(), PEERS[name]()) for name in peers}
    return {"slicenn": with_slicenn, **others}


def step(make, device, tokens=512, unit="inputs", storage="fp32"):
    base = make()
    fresh = loader(base, device, storage)
    ids = torch.randint(
        base.config.vocab_size, (max(1, tokens // 128), min(tokens, 128)), device=device
    )

    def backward(model, **inputs):
        model(**inputs, labels=ids, use_cache=False).loss.backward()

    def floor():
        model = fresh().train()
        embed = model.get_input_embeddings()
        return lambda: backward(model, inputs_embeds=embed(ids).requires_grad_())

    def trained(prepare):
        model = prepare().train()
        return training(model, lambda: backward(model, input_ids=ids), fused=True)

    methods = adapted(fresh, unit, ["LoRA", "PaCA"] if storage == "NF4" else PEERS)
    return {"floor": floor} | {name: functools.partial(trained, m) for name, m in methods.items()}


def generate(make, device, batch):
    """Sixteen tokens after a prompt of eight. No adapter is merged."""
    base = make()
    fresh = loader(base, device, "fp32")
    ids = torch.randint(3, base.config.vocab_size, (batch, 8), device=device)
    options = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}

    def decoding(prepare):
        model = prepare().eval()
        return lambda: model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)

    methods = {"floor": fresh} | adapted(fresh, "inputs", PEERS)
    return {name: functools.partial(decoding, prepare) for name, prepare in methods.items()}


WORK = {
    "step on 512, inputs": step,
    "step on 512, outputs": functools.partial(step, unit="outputs"),
    "step on 64": functools.partial(step, tokens=64),
    "generate, batch 1": functools.partial(generate, batch=1),
    "generate, batch 8": functools.partial(generate, batch=8),
    "step in bf16": functools.partial(step, storage="bf16"),
    "step in NF4": functools.partial(step, storage="NF4"),
}
WORKLOADS = {
    f"{model}, {name}": functools.partial(work, make)
    for model, make in {"six layers": six_layers, "SmolLM2": smollm}.items()
    for name, work in WORK.items()
}
