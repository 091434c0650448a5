"""The manual's recipe for new characters in a CTC speech model."""

import json
import re
from pathlib import Path

import torch
import transformers as tf
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import hf

PAGE = Path(__file__).parents[3] / "docs" / "models.md"


def write_checkpoint(folder):
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABERSZ"]
    folder.mkdir()
    (folder / "vocab.json").write_text(json.dumps({c: n for n, c in enumerate(letters)}))
    tokenizer = tf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    tf.Wav2Vec2Processor(tf.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 16, "num_attention_heads": 2}
    convolutions = {"conv_dim": [32], "conv_stride": [40], "conv_kernel": [40]}
    config = tf.Wav2Vec2Config(
        vocab_size=len(letters), num_hidden_layers=1, **sizes, **convolutions
    )
    tf.Wav2Vec2ForCTC(config).save_pretrained(folder)


def test_new_characters_train_and_are_transcribed_by_transformers(base, folder, tmp_path):
    write_checkpoint(base)
    model = tf.AutoModelForCTC.from_pretrained(base)
    processor = tf.AutoProcessor.from_pretrained(base)
    sound = torch.randn(1, 400)
    stock = model(sound).logits

    recipe = re.search(r"A CTC model.*?```py\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)[1]
    exec(recipe, {"snn": snn, "model": model, "processor": processor})

    for text in ("BÄR ÜBER", "SÖ Ä"):
        ids = processor.tokenizer(text).input_ids
        assert processor.decode(ids) == text
    labels = torch.tensor([processor.tokenizer("ÜÄÖ").input_ids])
    optimizer = torch.optim.Adam(snn.leaves(model, "new").values(), lr=0.03)
    for _ in range(30):
        model(sound, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    hf.save(model, processor, folder)
    hf.export_merged(*hf.load(folder), tmp_path / "served")
    logits = tf.AutoModelForCTC.from_pretrained(tmp_path / "served")(sound).logits
    reopened = tf.AutoProcessor.from_pretrained(tmp_path / "served")
    assert reopened.decode(logits[0].argmax(-1)) == "ÜÄÖ"
    assert reopened.tokenizer("SÖ Ä").input_ids == ids
    assert_close(logits[..., : stock.shape[-1]], stock)
