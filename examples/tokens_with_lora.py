"""Teach a model two control tokens together with a LoRA adapter, then serve it from its folder.

    python examples/tokens_with_lora.py

"cat<plural>" is to be followed by " cats", and "cats<singular>" by " cat". The nouns are a
model-written toy list.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

import slicenn.hf
import slicenn.torch as snn

NOUNS = """cat dog car book tree bird house road door chair river phone apple king ship star song
game horse table window garden letter island flower engine""".split()  # noqa: SIM905
HELD_OUT = ["boat", "cloud", "farmer", "lamp"]


def pairs(nouns):
    """Prompts and their answers."""
    for noun in nouns:
        yield f"Word: {noun}<plural>", f" {noun}s"
        yield f"Word: {noun}s<singular>", f" {noun}"


def train(name, steps, folder):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    slicenn.hf.add_tokens(model, tokenizer, ["<plural>", "<singular>"])
    transposed = model.config.model_type == "gpt2"  # its layers store inputs x outputs
    config = LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM", fan_in_fan_out=transposed)
    model = get_peft_model(model, config)
    snn.unfreeze(model, "new")  # get_peft_model froze everything but its adapter

    groups = snn.param_groups(model, {"new": {"lr": 1e-2}}, frozen=False)
    Trainer(
        model,
        TrainingArguments(folder, max_steps=steps, save_strategy="no", dataloader_pin_memory=False),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=[tokenizer(prompt + answer) for prompt, answer in pairs(NOUNS)],
        optimizers=(torch.optim.AdamW(groups, lr=3e-3), None),
        callbacks=[slicenn.hf.RegionsCallback(tokenizer)],  # for when checkpoints are turned on
    ).train()

    slicenn.hf.save(model, tokenizer, folder)


def serve(folder):
    model, tokenizer = slicenn.hf.load(folder)
    for prompt, answer in pairs(HELD_OUT):
        inputs = tokenizer(prompt, return_tensors="pt")
        length = len(tokenizer.encode(answer, add_special_tokens=False))
        ids = model.generate(**inputs, max_new_tokens=length, do_sample=False)
        print(f"{prompt} -> {tokenizer.decode(ids[0, -length:])!r}, expected {answer!r}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output", type=Path, help="a folder to keep the adapter and tokens in")
    options = parser.parse_args(argv)
    set_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.output or Path(scratch)
        train(options.model, options.steps, folder)
        serve(folder)


if __name__ == "__main__":
    main()
