"""Tiny models that were loaded by name, as a saved folder needs, and ways to look at folders."""

import contextlib
import json
import resource

import torch
import transformers as tf
from safetensors import safe_open

import slicenn.torch as snn
from slicenn import hf
from tests.hf.models import ARCHITECTURES, TOKENS, WORDS, tiny, tiny_tokenizer, train

PROBE = [9, WORDS, 4, WORDS + 2, WORDS + 1]
OLD_PROBE = [9, 4, 7, 30]
NF4 = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")


def make_base(folder, name="llama", seed=0):
    tiny(name, seed).save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"})
    tokenizer.chat_template = "old"
    tokenizer.save_pretrained(folder)
    return folder


def from_base(folder, name="llama", **options):
    if not (folder / "config.json").exists():
        make_base(folder, name)
    model = getattr(tf, ARCHITECTURES[name][0]).from_pretrained(folder, **options)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # it cannot pack layers this small
            module.support_avx512bf16_for_cpu = False
    return model, tf.AutoTokenizer.from_pretrained(folder)


def trained_from(folder, name="llama", chosen=True, **options):
    """A model whose new tokens, and a share of whose layers, have trained."""
    model, tokenizer = from_base(folder, name, **options)
    hf.add_tokens(model, tokenizer, TOKENS)
    if chosen:
        snn.choose(model, "*_proj" if "llama" in name else "*.mlp.c_*", share=0.2)
    snn.train_only(model, "new", *["chosen"] * chosen)
    train(model, PROBE)
    return model, tokenizer


def with_new_end(base):
    model, tokenizer = from_base(base)
    hf.add_tokens(model, tokenizer, ["<a>", tf.AddedToken("<end>", special=True)])
    tokenizer.eos_token, tokenizer.chat_template = "<end>", "new"
    snn.train_only(model, "new")
    train(model, [9] + [WORDS + 1] * 3, steps=10, lr=0.1)
    return model, tokenizer


def assert_stops(model, tokenizer):
    assert (tokenizer.chat_template, tokenizer.eos_token) == ("new", "<end>")
    generated = model.generate(torch.tensor([[9]]), max_new_tokens=5)
    assert tokenizer.convert_ids_to_tokens(generated[0]) == ["w9", "<end>"]


def whole_tensors(folder):
    """The paths of the tensors that a saved folder holds outside any region."""
    with safe_open(folder / "regions.safetensors", "pt") as file:
        keys = {key.removesuffix(":rest") for key in file.keys()}  # noqa: SIM118
    return {key for key in keys if ":" not in key and " " not in key}


def files_in(folder):
    """Every file's bytes, and every subfolder, to show that nothing changed."""
    found = sorted(folder.rglob("*"))
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in found}


@contextlib.contextmanager
def editing(file):
    """The JSON of a file, which is written back afterwards."""
    body = json.loads(file.read_text())
    yield body
    file.write_text(json.dumps(body))


@contextlib.contextmanager
def full_disk(room):
    """Writing fails beyond `room` bytes of any file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
