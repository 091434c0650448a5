"""What the commands measure before and after a change, and what they say of it."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers as tf

from slicenn import hf
from slicenn.hf._evaluation.evidence import KNOWN, TEXT, Baseline
from tests.hf.models import COMMON, T5
from tests.hf.vocabularies import ENGLISH, GERMAN, encode, pair

WORDS = " ".join(ENGLISH).split()
LINES = [" ".join(WORDS[start : start + 3 + start % 4]) for start in range(0, 30, 2)]
SAMPLE = {"initializer_range": 0.5}  # so that a random model's answers depend on its input


def encoder(head, **settings):
    tokenizer = pair("cased")[1]
    config = tf.BertConfig(**COMMON, **SAMPLE, vocab_size=len(tokenizer), **settings)
    return getattr(tf, f"Bert{head}")(config).eval(), tokenizer


def seq2seq():
    tokenizer = pair("t5")[1]
    config = tf.T5Config(**T5, vocab_size=len(tokenizer), decoder_start_token_id=0)
    return tf.T5ForConditionalGeneration(config).eval(), tokenizer


MODELS = {
    "decoder": lambda: pair("gpt2"),
    "encoder-decoder": seq2seq,
    "encoder": lambda: encoder("Model"),
    "masked": lambda: encoder("ForMaskedLM"),
    "classifier": lambda: encoder("ForSequenceClassification", num_labels=5),
    "reranker": lambda: encoder("ForSequenceClassification", num_labels=1),
    "tagger": lambda: encoder("ForTokenClassification", num_labels=5),
    "reader": lambda: encoder("ForQuestionAnswering"),
}


def damaged(model):
    model = copy.deepcopy(model)
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    return model


def figures(report, lines=TEXT):
    return {f.measure.name: (f.before, f.after) for f in report.figures if f.lines == lines}


def said(report):
    return " ".join(report.render("Try this.", "Try that.").split())


@pytest.mark.parametrize("kind", MODELS)
def test_it_tells_a_damaged_model_from_one_whose_ids_only_moved(kind):
    model, tokenizer = MODELS[kind]()
    baseline = Baseline(model.train(), tokenizer, LINES, ENGLISH * 4 + LINES)
    verdict = said(baseline.compare(damaged(model), tokenizer))
    assert "worse on what it knew" in verdict and "Try that." in verdict
    assert "Nothing got" not in verdict and model.training
    assert "Nothing got clearly worse" in said(baseline.compare(model, tokenizer))
    if not model.can_generate() and kind != "reranker":  # a writer's odds do change
        size = len(tokenizer)
        hf.trim_vocabulary(model, tokenizer, ENGLISH + LINES, min_count=1)
        assert len(tokenizer) < size
        assert "Nothing got clearly worse" in said(baseline.compare(model, tokenizer))


def test_a_decoder_s_figures_are_those_of_transformers():
    model, tokenizer = pair("gpt2")
    baseline = Baseline(model, tokenizer, GERMAN, LINES)
    stock = copy.deepcopy((model, tokenizer))
    hf.extend_vocabulary(model, tokenizer, GERMAN, 30)
    report = baseline.compare(model, tokenizer)
    for side, (model, tokenizer) in enumerate([stock, (model, tokenizer)]):  # noqa: B020
        rows = [torch.tensor([encode(tokenizer, "\n") + encode(tokenizer, t)]) for t in GERMAN]
        nats = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
        bits = nats / math.log(2) / len("".join(GERMAN).encode())
        assert figures(report)["Bits per byte"][side] == pytest.approx(bits, rel=1e-4)
        tokens = sum(ids.numel() - 1 for ids in rows) / len(" ".join(GERMAN).split())
        assert figures(report)["Tokens per word"][side] == pytest.approx(tokens)
    assert "Greedy continuations unchanged" in figures(report, KNOWN)


def test_a_decoder_knew_its_own_text():
    model, tokenizer = pair("gpt2")
    verdict = said(Baseline(model, tokenizer, []).compare(damaged(model), tokenizer))
    assert "worse on what it knew" in verdict and "Your text was not measured" in verdict


def test_an_encoder_s_cosines_and_search_are_those_of_its_mean_states():
    model, tokenizer = encoder("Model")
    other, translations = damaged(model), [f"{line} and" for line in LINES]

    def embedded(model, lines):
        states = [model(**tokenizer(line, return_tensors="pt"))[0].mean(1) for line in lines]
        return F.normalize(torch.cat(states).detach())

    report = Baseline(model, tokenizer, LINES, translations=translations).compare(other, tokenizer)
    cosines = (embedded(model, LINES) * embedded(other, LINES)).sum(1)
    assert figures(report)["Cosine with the old embedding"][1] == pytest.approx(
        cosines.mean().item(), 1e-4
    )
    assert figures(report)["Cosine, worst hundredth"][1] == pytest.approx(
        cosines.min().item(), 1e-4
    )
    index = embedded(model, translations)
    nearest = [(embedded(m, LINES) @ index.T).argmax(1) for m in (model, other)]
    shares = [(row == torch.arange(len(LINES))).float().mean().item() for row in nearest]
    assert figures(report)["Finds its translation"] == pytest.approx(shares)
    assert shares[0] > shares[1] and "finds its translation" in said(report)


def test_agreement_with_a_model_that_could_not_read_the_text_is_no_success():
    model, tokenizer = encoder("Model")
    telugu = ["ఇది ఒక పుస్తకం", "నాకు నీళ్లు కావాలి", "వాన పడుతోంది"]
    baseline = Baseline(model, tokenizer, telugu)
    hf.extend_vocabulary(model, tokenizer, telugu, 25)
    verdict = said(baseline.compare(model, tokenizer))
    assert "does not show that the new one understands it" in verdict
    assert "Nothing got" not in verdict and "It got worse" not in verdict  # for its longer spelling


def test_a_model_that_needs_images_gets_the_tokenizer_s_figures():
    tokenizer = pair("clip")[1]
    text, vision = COMMON | {"vocab_size": len(tokenizer)}, COMMON | {"image_size": 32}
    model = tf.CLIPModel(tf.CLIPConfig(text_config=text, vision_config=vision))
    report = Baseline(model, tokenizer, LINES).compare(model, tokenizer)
    assert list(figures(report)) == ["Tokens per word"]
    assert "Only the tokenizer was measured" in said(report)
