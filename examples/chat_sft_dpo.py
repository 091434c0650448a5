"""Teach a base model chat tokens with SFT, then a manner of answering with DPO.

    pip install trl
    python examples/chat_sft_dpo.py

Three new tokens and 1% of each linear layer train. SFT sees short answers and whole sentences, and
DPO prefers the sentences. Its reference is the model as SFT left it, at the cost of a copy of what
trains. The questions come from word_pairs.csv, a model-written toy list.

With the defaults and one seed, of 36 held-out questions:

    After                                        Answers that stop   The right sentence
    adding the tokens                            19                  4
    30 steps of SFT, mostly on one-word answers  36                  1
    10 steps of DPO                              36                  13
"""

import argparse
import csv
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AddedToken, AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import slicenn.hf
import slicenn.torch as snn

END = "<|end|>"
STARTS = {"<|user|>": "Question:", "<|assistant|>": " Answer:", END: "\n"}
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|> {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def read_facts():
    """Questions, each with a whole sentence and a short answer: to train on, and held out."""
    train, held_out = [], []
    with Path(__file__).with_name("word_pairs.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            subject, answer = f"{row['token'].strip('<>')} of {row['word']}", row["answer"]
            fact = {
                "prompt": [{"role": "user", "content": f"What is the {subject}?"}],
                "chosen": [{"role": "assistant", "content": f"The {subject} is {answer}."}],
                "rejected": [{"role": "assistant", "content": f"{answer}."}],
            }
            (train if row["use"] == "train" else held_out).append(fact)
    return train, held_out


def report(stage, model, tokenizer, facts):
    prompts = tokenizer.apply_chat_template(
        [fact["prompt"] for fact in facts], add_generation_prompt=True, tokenize=False
    )
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    ids = model.eval().generate(
        **inputs.to(model.device), max_new_tokens=12, do_sample=False, use_cache=True, **ends
    )
    texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :])
    answers = [text.partition(END)[0].strip() for text in texts]
    stopped = sum(END in text for text in texts)
    sentences = sum(
        a == fact["chosen"][0]["content"] for a, fact in zip(answers, facts, strict=True)
    )
    print(
        f"{stage}: of {len(facts)} held-out answers, {stopped} stop and {sentences} are the right "
        f"sentence. The first: {answers[0]!r}"
    )


def teach(name, steps, folder):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = [AddedToken(token, special=True) for token in STARTS]
    slicenn.hf.add_tokens(model, tokenizer, tokens, init=STARTS)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.eos_token, tokenizer.chat_template = END, TEMPLATE
    snn.choose(model, share=0.01)
    snn.train_only(model, "new", "chosen")

    train, held_out = read_facts()
    report("Base", model, tokenizer, held_out)
    has_gpu = torch.cuda.is_available()
    options = {"output_dir": str(folder), "save_strategy": "no", "report_to": []}
    options |= {"bf16": has_gpu, "dataloader_pin_memory": has_gpu}

    # Two short answers for each sentence, so that DPO has something to change.
    sides = ["chosen", "rejected", "rejected"]
    chats = [{"messages": fact["prompt"] + fact[side]} for fact in train for side in sides]
    slicenn.hf.with_regions(SFTTrainer)(
        model,
        args=SFTConfig(max_steps=steps, learning_rate=1e-3, **options),
        train_dataset=Dataset.from_list(chats),
        processing_class=tokenizer,
        groups={"new": {"lr": 1e-2}},
    ).train()
    report("SFT", model, tokenizer, held_out)

    trainer = slicenn.hf.with_regions(DPOTrainer)(
        model,
        args=DPOConfig(max_steps=max(1, steps // 3), learning_rate=1e-4, **options),
        train_dataset=Dataset.from_list(train),
        processing_class=tokenizer,
    )
    trainer.train()
    report("DPO", model, tokenizer, held_out)
    trainer.save_model()


def serve(folder):
    model, tokenizer = slicenn.hf.load(folder)
    size = (folder / "regions.safetensors").stat().st_size
    report(f"Base and a file of {size / 1e6:.1f} MB", model, tokenizer, read_facts()[1])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=30, help="of SFT; DPO takes a third as many")
    parser.add_argument("--output", type=Path, help="a folder to keep what was trained in")
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    set_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.output or Path(scratch)
        teach(options.model, options.steps, folder)
        serve(folder)


if __name__ == "__main__":
    main()
