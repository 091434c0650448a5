"""The example of SFT and DPO, on a tiny Llama with the real tokenizer."""

import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from tests.hf.models import DECODER


def test_chat_sft_dpo(tmp_path, capsys):
    tokenizer = tf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    config = tf.LlamaConfig(**DECODER, vocab_size=len(tokenizer), tie_word_embeddings=True)
    for each in (tokenizer, tf.LlamaForCausalLM(config)):
        each.save_pretrained(tmp_path / "base")
    main = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "chat_sft_dpo.py"))["main"]
    main(["--model", str(tmp_path / "base"), "--steps", "3", "--output", str(tmp_path / "out")])

    out = capsys.readouterr().out
    _, _, after_dpo, served = re.findall(r": of 36 held-out answers, (.*)", out)
    assert served == after_dpo
    first_dpo_loss = re.findall(r"'train_loss': '?([\d.]+)", out)[-1]
    assert float(first_dpo_loss) == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-3)
    saved = load_file(tmp_path / "out" / "regions.safetensors")
    assert {key.split(":")[1] for key in saved if "/" not in key} == {"new", "chosen"}
    assert not (tmp_path / "out" / "model.safetensors").exists()
