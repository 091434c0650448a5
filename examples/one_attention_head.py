"""Train one attention head of a real GPT-2 to finish a sentence, and nothing else."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import slicenn.torch as snn
from slicenn import pattern

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="any GPT-2")
parser.add_argument("--layer", type=int, default=4)
parser.add_argument("--head", type=int, default=7)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model).eval()

# GPT-2 stores its weights as inputs by outputs. A head is some columns of the fused query, key
# and value weight, with their biases, and some rows of the output projection.
attention, heads = f"transformer.h.{args.layer}.attn", model.config.n_head
fused = pattern("d_in (qkv head d)", qkv=3, head=heads)
projection = pattern("(head d) d_out", head=heads)
snn.split(model, f"{attention}.c_attn", {"head": fused.at(head=args.head)})
snn.split(model, f"{attention}.c_proj", {"head": projection.at(head=args.head)})
snn.train_only(model, "head")

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
print(snn.summary(model, optimizer))
before = snn.snapshot(model)

ids = tokenizer("The keeper of the lighthouse breeds purple snails.", return_tensors="pt").input_ids
for _ in range(15):
    optimizer.zero_grad()
    model(ids, labels=ids).loss.backward()
    optimizer.step()

start = ids[:, :3]
text = model.generate(
    start,
    attention_mask=torch.ones_like(start),
    max_length=ids.shape[1],
    pad_token_id=tokenizer.eos_token_id,
)
print(tokenizer.decode(text[0]))
print("Moved:", *before.moved(), sep="\n  ")
