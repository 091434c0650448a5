"""Exports of a sentence encoder, as sentence-transformers opens them."""

import peft
import pytest
import transformers as tf
from sentence_transformers import SentenceTransformer
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, hf
from tests.hf.checkpoints import files_in
from tests.hf.commands.test_command import difference, run
from tests.hf.export.test_peft_export import nudge
from tests.hf.models import TOKENS
from tests.hf.published import FILES, publish

TEXTS = ["w9 w4", "w9 w4 w8 w8 w5 w6 w30 w31", "<a> w9 <c>"]
MODULE_FILES = [*FILES["encoder"], "2_Dense/model.safetensors"]


def opened(folder):
    return SentenceTransformer(str(folder), device="cpu")


def changed_files(base, folder):
    old, new = files_in(base), files_in(folder)
    return {name for name in MODULE_FILES if old[name] != new[name]}


@pytest.fixture
def encoder(base):
    return opened(publish("encoder", base))


def test_the_command_keeps_pooling_prompts_and_the_length_limit(encoder, base, folder, tmp_path):
    stock = encoder.encode(TEXTS[:2])
    hf.add_tokens(encoder, encoder.tokenizer, TOKENS)
    snn.train_only(encoder, "new")
    nudge(encoder)
    hf.save(encoder, None, tmp_path / "tuned")
    result = run("export", tmp_path / "tuned", folder)
    assert difference(result) < 1e-5 and "embeddings" in result.stdout
    assert_close(opened(folder).encode(TEXTS), encoder.encode(TEXTS))
    assert_close(opened(folder).encode(TEXTS[:2]), stock)
    assert not changed_files(base, folder)


def test_its_transformer_alone_is_exported_with_the_modules(encoder, base, folder):
    model, tokenizer = tf.AutoModel.from_pretrained(base), tf.AutoTokenizer.from_pretrained(base)
    hf.add_tokens(model, tokenizer, TOKENS)
    hf.export_merged(model, tokenizer, folder)
    assert_close(opened(folder).encode(TEXTS[:2]), encoder.encode(TEXTS[:2]))


def test_a_lora_and_changed_modules_are_exported(encoder, base, folder):
    encoder.add_adapter(peft.LoraConfig(target_modules=["query"], init_lora_weights=False))
    snn.split(encoder, "2.linear", {"part": snn.at[:2]})
    nudge(encoder[2])
    encoder.max_seq_length, encoder.prompts["q"] = 4, "w11 "
    hf.export_merged(encoder, None, folder)
    assert_close(opened(folder).encode(TEXTS), encoder.encode(TEXTS))
    assert changed_files(base, folder).isdisjoint({"modules.json", "1_Pooling/config.json"})


@pytest.mark.parametrize("base_kind", ["encoder", "pretrained"])
def test_other_modules_than_the_checkpoint_s_are_exported(base_kind, base, folder):
    encoder = SentenceTransformer(modules=list(opened(publish(base_kind, base)))[:2], device="cpu")
    hf.export_merged(encoder, None, folder)
    assert_close(opened(folder).encode(TEXTS), encoder.encode(TEXTS))
    assert not (folder / "2_Dense").exists()


def test_an_adapter_opens_as_a_sentence_encoder(encoder, folder, tmp_path):
    snn.choose(encoder, share=0.2)
    snn.train_only(encoder, "chosen")
    nudge(encoder)
    hf.export_peft(encoder, folder)
    assert_close(opened(folder).encode(TEXTS), encoder.encode(TEXTS))
    hf.add_tokens(encoder, encoder.tokenizer, TOKENS)
    with pytest.raises(SliceError, match="does not resize"):
        hf.export_peft(encoder, tmp_path / "grown")
