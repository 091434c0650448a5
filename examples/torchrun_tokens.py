"""Train a new token with Trainer across processes.

    torchrun --nproc-per-node 2 examples/torchrun_tokens.py

Add the tokens and choose what trains before Trainer wraps the model. The ranks then exchange the
gradients of the new rows only.
"""

import argparse
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

import slicenn.hf
import slicenn.torch as snn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", type=Path, default=Path("torchrun_tokens"))
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(args.model)
ids = slicenn.hf.add_tokens(model, tokenizer, ["<weather>"])
snn.train_only(model, "new")

places = ["Oslo", "Lima", "Cairo", "Perth", "Quito", "Delhi", "Rome", "Tokyo"]
texts = [f"{place}<weather> Rain is expected today." for place in places]
settings = TrainingArguments(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=2,
    learning_rate=0.05,
    logging_steps=5,
    save_strategy="no",
    use_cpu=not torch.cuda.is_available(),
    ddp_find_unused_parameters=False,
)
collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
Trainer(model, settings, collator, [tokenizer(text) for text in texts]).train()

# Every rank calls this, and one writes.
args.output.mkdir(exist_ok=True)
slicenn.hf.save_tokens(model, tokenizer, args.output / "tokens.safetensors")
row = model.get_input_embeddings().weight[ids[0]]
print(f"rank {settings.process_index} of {settings.world_size}: the row's norm is {row.norm():.6f}")
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
