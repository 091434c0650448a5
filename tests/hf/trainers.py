"""Tiny models with regions, and the real `Trainer` to run on them."""

import peft
import torch
import transformers as tf

import slicenn.torch as snn
from slicenn import at, hf
from tests.hf.models import TOKENS, WORDS, tiny, tiny_tokenizer

SEQUENCES = torch.randint(4, WORDS + 3, (8, 12), generator=torch.Generator().manual_seed(0))
PROBE = [4, 9, 17, 23]
QUIET = {"use_cpu": True, "disable_tqdm": True, "report_to": []}
SHORT = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-2, **QUIET}


def lora_config(**options):
    options = {"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | options
    return peft.LoraConfig(**options)


def stock(name, precision="fp32", folder=None):
    """With `folder` it has a name to be loaded by, as NF4 needs."""
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16
    if folder is None:
        return tiny(name).to(dtype)
    if not (folder / "config.json").exists():
        tiny(name).save_pretrained(folder)
    options = {}
    if precision == "nf4":
        options["device_map"] = {"": "cpu"}
        options["quantization_config"] = tf.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    model = tf.AutoModelForCausalLM.from_pretrained(str(folder), dtype=dtype, **options)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # it cannot pack layers this small
            module.support_avx512bf16_for_cpu = False
    return model


def padding_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"})
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    return tokenizer


def prepared(regions, name="llama", precision="fp32", folder=None, lora=False, unit="inputs"):
    """A model whose `regions` train, of "new", "chosen" and "cut", and its tokenizer."""
    model, tokenizer = stock(name, precision, folder), padding_tokenizer()
    if "new" in regions:
        rows = torch.randn(3, 16, generator=torch.Generator().manual_seed(1)) / 10
        hf.add_tokens(model, tokenizer, TOKENS, init=rows)
    if "chosen" in regions:
        snn.choose(model, share=1 / 8, unit=unit)
    if "cut" in regions:
        snn.split(model, "*_proj.weight", {"cut": at[:, [1, 5]]}, dtype=torch.float32)
    snn.train_only(model, *regions.split())
    if lora:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, lora_config(init_lora_weights=False))
        snn.unfreeze(model, *regions.split())
    return model, tokenizer


def trainer_for(model, tokenizer, folder, cls=None, *, keywords=None, **options):
    cls = cls or hf.with_regions(tf.Trainer)
    data = [{"input_ids": ids, "labels": ids} for ids in SEQUENCES % len(tokenizer)]
    arguments = tf.TrainingArguments(
        str(folder), **({"per_device_train_batch_size": 2} | SHORT | options)
    )
    return cls(
        model,
        arguments,
        data_collator=tf.default_data_collator,
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
        **(keywords or {}),
    )


def trained(model):
    """A copy of each leaf that trains, in full."""
    return {
        address: (p.full_tensor() if hasattr(p, "full_tensor") else p).detach().clone()
        for address, p in snn.leaves(model).items()
        if p.requires_grad
    }


def logged(trainer, name="loss"):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def assert_all_moved(before, after):
    assert before
    assert [address for address in before if torch.equal(before[address], after[address])] == []


class Changes(tf.TrainerCallback):
    """Calls `changes[step](model, optimizer)` at that event, when so many steps are done."""

    def __init__(self, changes, event="on_step_end"):
        def change(args, state, control, model, optimizer, **_):
            if state.global_step in changes:
                changes[state.global_step](model, optimizer)

        setattr(self, event, change)


def moving(seed, with_optimizer=True):
    """A change that moves the regions "chosen", as the manual does."""

    def move(model, optimizer):
        optimizer = optimizer if with_optimizer else None
        snn.merge(model, "chosen", optimizer=optimizer)
        snn.choose(model, share=1 / 8, by="random", seed=seed, optimizer=optimizer)

    return move
