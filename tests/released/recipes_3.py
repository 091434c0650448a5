"""What release 0.3's samples hold. They were stored by running this with that release installed:

python -m tests.released.recipes_3 tests/data/release3

The tests build some of these models again, so what the definitions build must not change.
"""

import os
import shutil
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import mlx_lm
import numpy as np
import peft
import torch
import transformers as tf
from mlx_lm.tuner.utils import linear_to_lora_layers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import slicenn
import slicenn.mlx
from slicenn import hf
from slicenn.mlx import lm
from tests.released import recipes, recipes_2
from tests.released.models_2 import BACKENDS, RATE, base_values, prepared
from tests.released.recipes_2 import TORCH, dump

KINDS = ["chosen", "wide", "quantized", "whole"]
ALPHABET = "Ġ<>abcdeinorstuw"  # byte-level BPE spells a space as Ġ
TOKENS, CORPUS = ["<a>", "<end>"], ["eins und eins"] * 4
TEXT = "eins<a> und<end> oder"


def store_base():
    """A Llama of a few hundred parameters, which transformers and mlx-lm both open."""
    bpe = Tokenizer(models.BPE({letter: i for i, letter in enumerate(ALPHABET)}, []))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<s>")
    config = tf.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=tokenizer.eos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = tf.LlamaForCausalLM(config)
    for path, parameter in model.named_parameters():
        parameter.data = torch.tensor(base_values(path, parameter.shape)) + ("norm" in path)
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")


def torch_base(folder="base", cls=tf.AutoModelForCausalLM):
    return cls.from_pretrained(folder), tf.AutoTokenizer.from_pretrained(folder)


def with_tokens():
    """Added and learned tokens, a new end token, and a changed config."""
    model, tokenizer = torch_base()
    hf.extend_vocabulary(model, tokenizer, CORPUS, 4, name="learned")
    hf.add_tokens(model, tokenizer, TOKENS)
    tokenizer.eos_token = "<end>"
    model.config.max_position_embeddings = 64
    slicenn.train_only(model, "learned", "new")
    return model, tokenizer


def with_lora(folder="base"):
    model, tokenizer = torch_base(folder)
    hf.add_tokens(model, tokenizer, TOKENS)
    slicenn.choose(model, "*.up_proj", share=1 / 4)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["o_proj"]))
    slicenn.unfreeze(model, "new", "chosen")
    return model, tokenizer


def with_random_head():
    model, tokenizer = torch_base(cls=tf.AutoModelForSequenceClassification)
    slicenn.choose(model, "*.up_proj", share=1 / 4)
    slicenn.train_only(model, "chosen")  # so the head is saved although it never trains
    return model, tokenizer


def with_resized_table():
    model, tokenizer = torch_base()
    tokenizer.add_tokens(TOKENS)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    slicenn.choose(model, "*.up_proj", share=1 / 4)
    slicenn.train_only(model, "chosen")
    return model, tokenizer


def mlx_with_tokens():
    model, tokenizer = mlx_lm.load("base")
    lm.extend_vocabulary(model, tokenizer, CORPUS, 4, name="learned")
    lm.add_tokens(model, tokenizer, TOKENS)
    slicenn.mlx.train_only(model, "learned", "new")
    return model, tokenizer


def mlx_with_lora():
    model, tokenizer = mlx_lm.load("base")
    lm.add_tokens(model, tokenizer, TOKENS)
    model.freeze()
    linear_to_lora_layers(model, 1, {"rank": 2, "scale": 2.0, "dropout": 0.0})
    slicenn.mlx.unfreeze(model, "new")
    return model, tokenizer


FOLDERS = {
    "hf_tokens": with_tokens,
    "hf_lora": with_lora,
    "hf_head": with_random_head,
    "hf_resized": with_resized_table,
    "lm_tokens": mlx_with_tokens,
    "lm_lora": mlx_with_lora,
}


def logits(model, ids):
    if isinstance(model, torch.nn.Module):
        return model(torch.tensor([ids])).logits
    return model(mx.array([ids]))


def outputs(model, tokenizer):
    ids = tokenizer.encode(TEXT)
    return {"ids": ids, "logits": np.float32(logits(model, ids).tolist())}


def train_one_step(model, ids):
    if isinstance(model, torch.nn.Module):
        logits(model, ids).sin().sum().backward()
        torch.optim.Adam(model.parameters(), 0.1).step()
    else:
        _, grads = mlx.nn.value_and_grad(model, lambda: mx.sin(logits(model, ids)).sum())()
        mlx.optimizers.Adam(0.1).update(model, grads)


def store_folder(name):
    model, tokenizer = FOLDERS[name]()
    library = hf if name.startswith("hf") else lm
    train_one_step(model, tokenizer.encode(TEXT))
    model.eval()
    library.save(model, tokenizer, name)
    np.savez(f"{name}.npz", **outputs(model, tokenizer))
    if name.endswith("tokens"):
        library.save_tokens(model, tokenizer, f"{name}.safetensors")
    if name == "hf_tokens":
        dump("hf_tokens.pickle", (model, hf.RegionsCallback(tokenizer)))


def trainer(base, folder):
    """A `with_regions` trainer of tokens, overlays and a LoRA. It saves after two of four steps."""
    torch.manual_seed(0)
    model, tokenizer = with_lora(base)
    arguments = tf.TrainingArguments(
        str(folder),
        max_steps=4,
        save_steps=2,
        learning_rate=RATE,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    ids = torch.tensor(tokenizer.encode(TEXT))
    return hf.with_regions(tf.Trainer)(
        model,
        arguments,
        data_collator=tf.default_data_collator,
        train_dataset=[{"input_ids": ids, "labels": ids}],
        processing_class=tokenizer,
    )


def store_trainer():
    run = trainer("base", "trainer")
    run.train()
    shutil.rmtree("trainer/checkpoint-4")
    np.savez("trainer/end.npz", **TORCH.trainable(run.model))


def store_reports(backend):
    model, optimizer = prepared(backend, "wide")
    summary = backend.snn.summary(model, optimizer)
    reports = model, optimizer, backend.snn.snapshot(model), summary, str(summary)
    dump(f"{backend.name}_reports.pickle", reports)


def make_portable():
    """A folder names a local base by its absolute path. Leave the name that is relative to here."""
    for file in [*Path().rglob("*.json"), *Path().rglob("*.md")]:
        file.write_text(file.read_text("utf-8").replace(f"{Path.cwd()}/", ""), "utf-8")


def store():
    for backend in BACKENDS.values():
        for kind in KINDS:
            recipes_2.store_run(backend, kind, Path(f"{backend.name}_{kind}"))
        recipes_2.store_layers(backend)
        store_reports(backend)
    store_base()
    for name in FOLDERS:
        store_folder(name)
    store_trainer()
    valve = slicenn.gate(torch.ones(2))[1]
    valve.close(slicenn.at[0])
    dump("valve.pickle", valve)
    dump("regions.pickle", recipes.regions())
    dump("callables.pickle", recipes.callables())
    dump("methods.pickle", methods())
    make_portable()


def methods():
    return [slicenn.Region.mask, slicenn.Valve.close, slicenn.mlx.SlicedLinear.from_module]


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])  # so that the base and a trainer's folder have relative names
    store()
