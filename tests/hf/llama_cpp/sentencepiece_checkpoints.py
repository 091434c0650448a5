"""Small checkpoints whose tokenizers the sentencepiece library trained, as their makers' were."""

import io
import json

import sentencepiece
import transformers as tf

from tests.hf.models import DECODER
from tests.hf.vocabularies import ENGLISH

BPE = {"model_type": "bpe", "vocab_size": 400, "byte_fallback": True}
BPE |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
T5_IDS = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
# The file's name, the trainer's options, the tokenizer's config, and how far its class shifts ids.
KINDS = {
    "llama": ("tokenizer.model", BPE, {"tokenizer_class": "LlamaTokenizer", "legacy": False}, 0),
    "t5": ("spiece.model", T5_IDS, {"tokenizer_class": "T5Tokenizer", "extra_ids": 2}, 0),
    "xlm-r": ("sentencepiece.bpe.model", {}, {"tokenizer_class": "XLMRobertaTokenizer"}, 1),
}


def write_checkpoint(kind, folder):
    name, options, config, _ = KINDS[kind]
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(ENGLISH * 3),
        model_writer=trained,
        **{"vocab_size": 100, "character_coverage": 1.0, "hard_vocab_limit": False} | options,
        num_threads=1,
        minloglevel=2,
    )
    folder.mkdir()
    (folder / name).write_bytes(trained.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    tokenizer.save_pretrained(folder)
    tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER, vocab_size=len(tokenizer))).save_pretrained(
        folder
    )
    return folder


def open_checkpoint(folder):
    return tf.AutoModelForCausalLM.from_pretrained(folder), tf.AutoTokenizer.from_pretrained(folder)
