"""`train_tokens` with translations, and with a script that the model read as unknown."""

import itertools
import random

import pytest
import sentence_transformers as st
import torch
import transformers as tf
from sentence_transformers.sentence_transformer import modules

import slicenn.torch as snn
from slicenn import SliceError, hf
from tests.hf.teaching.test_train_tokens import extended, rows, stock
from tests.hf.vocabularies import GERMAN

WORDS = {
    "మిల్లు": "miller", "గాయని": "singer", "నక్క": "fox", "కుక్క": "dog",
    "రాత్రి": "nights", "పగలు": "days", "వేగం": "quick", "బద్ధకం": "lazy",
}  # fmt: skip
SENTENCES = random.Random(0).sample(list(itertools.combinations(WORDS, 3)), 56)
TEXTS = [" ".join(words) for words in SENTENCES]
ENGLISH = [" ".join(map(WORDS.get, words)) for words in SENTENCES]
TRAINED, HELD_OUT = slice(40), slice(40, None)


def encoder_with(pooling, folder, **options):
    model, tokenizer = stock("encoder", "cased", initializer_range=0.2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    parts = [modules.Transformer(str(folder)), modules.Pooling(16, pooling), modules.Dense(16, 12)]
    return st.SentenceTransformer(modules=parts, device="cpu", **options)


def embed(encoder, texts):
    return encoder.encode(texts, convert_to_tensor=True, normalize_embeddings=True)


def teach(encoder, **options):
    hf.train_tokens(
        encoder, encoder.tokenizer, TEXTS[TRAINED], translations=ENGLISH[TRAINED], **options
    )


@pytest.mark.parametrize("pooling", ["mean", "cls", "max"])
def test_unseen_sentences_find_their_translations_in_the_old_index(pooling, tmp_path):
    encoder = encoder_with(pooling, tmp_path, prompts={"a": "Paris "}, default_prompt_name="a")
    index = embed(encoder, ENGLISH[HELD_OUT])

    def hit_rate():
        nearest = (embed(encoder, TEXTS[HELD_OUT]) @ index.T).argmax(1)
        return (nearest == torch.arange(len(index))).float().mean()

    hf.add_tokens(encoder, encoder.tokenizer, list(WORDS), init="pieces")
    before, snapshot = hit_rate(), snn.snapshot(encoder)
    teach(encoder, steps=30)
    assert before < 0.3 and hit_rate() > 0.8
    assert torch.equal(embed(encoder, ENGLISH[HELD_OUT]), index)
    assert set(snapshot.moved()) == set(snn.leaves(encoder, "new"))


def test_a_bare_transformer_learns_with_its_checkpoints_pooling(tmp_path):
    encoder_with("max", tmp_path / "base").save(str(tmp_path / "whole"), create_model_card=False)
    encoder = st.SentenceTransformer(str(tmp_path / "whole"), device="cpu")
    model = tf.AutoModel.from_pretrained(tmp_path / "whole")
    tokenizer = tf.AutoTokenizer.from_pretrained(tmp_path / "whole")
    for pair in (encoder, encoder.tokenizer), (model, tokenizer):
        hf.add_tokens(*pair, list(WORDS), init="pieces")
        hf.train_tokens(*pair, TEXTS, translations=ENGLISH, steps=3)
    torch.testing.assert_close(rows(model), rows(encoder))


def test_batch_tokens_and_an_interruption_leave_the_result_as_it_is(tmp_path):
    encoder = encoder_with("mean", tmp_path)
    hf.add_tokens(encoder, encoder.tokenizer, list(WORDS), init="pieces")
    start, passes = rows(encoder), []

    def trained(**options):
        snn.leaf(encoder, "new").data.copy_(start.view(len(WORDS), -1))
        teach(encoder, steps=6, **options)
        return rows(encoder)

    def count(_, inputs):
        passes.append(inputs[0].shape[:2].numel())
        if torch.is_grad_enabled() and len(passes) == stop:
            raise KeyboardInterrupt

    wanted, stop = trained(), None
    encoder[0].auto_model.encoder.layer[0].register_forward_pre_hook(count)
    torch.testing.assert_close(trained(batch_tokens=50), wanted, atol=1e-4, rtol=0)
    assert max(passes) <= 50
    passes.clear()
    stop = 14
    with pytest.raises(KeyboardInterrupt):
        trained(checkpoint=tmp_path / "state")
    assert torch.equal(trained(checkpoint=tmp_path / "state"), wanted)


def test_a_second_run_does_not_undo_the_first(tmp_path):
    encoder = encoder_with("mean", tmp_path)
    hf.add_tokens(encoder, encoder.tokenizer, list(WORDS), init="pieces")
    teach(encoder, steps=30)
    first = rows(encoder)
    teach(encoder, steps=1, lr=1e-9)
    torch.testing.assert_close(rows(encoder), first)


def test_rows_of_an_unknown_script_differ_and_training_without_translations_warns(tmp_path):
    encoder = encoder_with("mean", tmp_path)
    hf.extend_vocabulary(encoder, encoder.tokenizer, TEXTS, 40)
    start = snn.leaf(encoder, "new").detach().clone()
    assert torch.pdist(start).min() > 0.1 * start.norm(dim=1).mean()
    with pytest.warns(UserWarning, match="100% of these passages largely as unknown tokens"):
        hf.train_tokens(encoder, encoder.tokenizer, TEXTS)
    assert torch.equal(snn.leaf(encoder, "new"), start)


@pytest.mark.parametrize(
    ("translations", "message"),
    [
        (ENGLISH[:-1], "translations ended after 55"),
        ([*ENGLISH, "dog"], "texts ended after 56"),
        ("english.txt", "the name of a file|translations ended"),
        ([None], "translations holds a NoneType"),
    ],
)
def test_there_must_be_one_translation_for_each_text(translations, message, tmp_path):
    encoder = encoder_with("mean", tmp_path)
    hf.add_tokens(encoder, encoder.tokenizer, list(WORDS))
    with pytest.raises(SliceError, match=message):
        hf.train_tokens(encoder, encoder.tokenizer, TEXTS, translations=translations)


@pytest.mark.parametrize(("name", "kind"), [("llama", "gpt2"), ("bert", "cased")])
def test_other_models_are_refused(name, kind):
    with pytest.raises(SliceError, match="translations are for sentence encoders"):
        hf.train_tokens(*extended(name, kind), GERMAN, translations=GERMAN)
