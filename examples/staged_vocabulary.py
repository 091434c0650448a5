"""Expand a vocabulary in two stages: the new rows alone, then the old rows too, at a low rate.

    python examples/staged_vocabulary.py

The corpus is a toy, made from model-written templates. Put your own text in its place.
"""

import argparse
import random
import tempfile
from pathlib import Path

import torch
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

TERMS = {
    " tachycardia": "a fast heartbeat",
    " bradycardia": "a slow heartbeat",
    " dyspnoea": "shortness of breath",
    " pyrexia": "a high temperature",
}
PEOPLE = ["The patient", "The child", "One visitor", "The driver", "A runner", "The nurse"]
TEMPLATES = [
    "{who} has{term}, which is {meaning}.",
    "{who} came in with {meaning}, known as{term}.",
    "{who} was told that{term} means {meaning}.",
]


def corpus():
    """Sentences to train on, and others to evaluate on."""
    sentences = [
        template.format(who=who, term=term, meaning=meaning)
        for template in TEMPLATES
        for who in PEOPLE
        for term, meaning in TERMS.items()
    ]
    random.Random(0).shuffle(sentences)
    return sentences[12:], sentences[:12]


def make_trainer(model, tokenizer, groups, steps, folder):
    """A `Trainer` whose optimizer has a group for each entry of `groups`."""
    train, held_out = ([tokenizer(text) for text in part] for part in corpus())
    arguments = TrainingArguments(
        folder, max_steps=steps, save_strategy="no", dataloader_pin_memory=False
    )
    optimizer = torch.optim.AdamW(snn.param_groups(model, groups, default=False), weight_decay=0)
    return Trainer(
        model,
        arguments,
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=train,
        eval_dataset=held_out,
        optimizers=(optimizer, None),
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20, help="in each stage")
    parser.add_argument("--output", type=Path, help="a folder to keep each stage's file in")
    options = parser.parse_args(argv)
    set_seed(0)

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # Each new row starts as the mean of the pieces that its word used to be cut into.
    slicenn.hf.add_tokens(model, tokenizer, list(TERMS), init={term: term for term in TERMS})

    stages = [{"new": {"lr": 1e-2}}, {"new": {"lr": 3e-3}, "rest": {"lr": 1e-4}}]
    report = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.output or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for number, groups in enumerate(stages, 1):
            snn.train_only(model, *groups)
            trainer = make_trainer(model, tokenizer, groups, options.steps, scratch)
            before = trainer.evaluate()["eval_loss"]
            trainer.train()
            after = trainer.evaluate()["eval_loss"]
            # Old rows are saved only once they train, so the first file is small.
            file = folder / f"stage{number}.safetensors"
            slicenn.hf.save_tokens(model, tokenizer, file)
            report.append(
                f"stage {number}: {snn.summary(model).trainable:,} values train, held-out loss "
                f"{before:.3f} -> {after:.3f}, file of {file.stat().st_size:,} bytes"
            )
    print(*report, sep="\n")


if __name__ == "__main__":
    main()
