"""Models with more tables than one, tables of other lengths, and ids that have a meaning."""

import copy

import pytest
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

import slicenn.torch as snn
from benchmarks import token_sweep
from slicenn import SliceError, hf
from tests.hf.models import (
    BART,
    COMMON,
    DECODER,
    TOKENS,
    WORDS,
    outputs,
    state,
    tiny,
    tiny_tokenizer,
    train,
)

MIXED = [5, WORDS, 9, WORDS + 2, WORDS + 1]


def randomised(model):
    for leaf in snn.leaves(model, "new").values():
        leaf.data.normal_()
    return model


@pytest.mark.parametrize(
    "name",
    [
        "T5GemmaForConditionalGeneration",  # a table on each side
        "MllamaForCausalLM",  # eight more rows than outputs
        "CpmAntForCausalLM",  # prompts after the last token
        "ApertusForCausalLM",  # a layer that reads the config's dtype
        "Inkling2ForCausalLM",  # a size for the embedding, and one for the head
        "InklingForCausalLM",  # logits cut off at a config field
        "DeepseekV4ForCausalLM",  # experts by token
        "BartForCausalLM",  # a body that names no embedding
        "ProphetNetForCausalLM",  # and one that has it twice
        "PerceiverForMaskedLM",  # no accessor for embedding or bias
        "IBertForMaskedLM",  # an embedding of its own making
        "MobileBertForMaskedLM",  # an empty half of a head
    ],
)
def test_a_sample_of_the_sweep(name):
    assert set(token_sweep.verdicts(name, token_sweep.CHECKS).values()) == {("right", "")}


def test_the_sweep_sees_a_config_that_is_left_behind(monkeypatch):
    monkeypatch.setattr(hf._model.tables.Vocabulary, "update_sizes", lambda self, size: None)
    assert token_sweep.main(["LlamaForCausalLM"]) == 1


@pytest.mark.parametrize("tied", [True, False])
def test_each_table_loads_into_each_class(tied, tokenizer, file):
    side = {**DECODER, "head_dim": 8, "vocab_size": WORDS}
    config = tf.T5GemmaConfig(
        encoder=side, decoder=side, vocab_size=WORDS, tie_word_embeddings=tied
    )
    stock = tf.T5GemmaForConditionalGeneration(config).eval()
    hf.add_tokens(model := copy.deepcopy(stock), tokenizer, TOKENS)
    hf.save_tokens(randomised(model), tokenizer, file, "new")
    hf.load_tokens(body := copy.deepcopy(stock.model), tiny_tokenizer(), file)
    assert torch.equal(outputs(body, MIXED), outputs(model.model, MIXED))
    hf.load_tokens(encoder := copy.deepcopy(stock.model.encoder), tiny_tokenizer(), file)
    assert_close(encoder.state_dict(), model.model.encoder.state_dict(), rtol=0, atol=0)
    hf.save_tokens(body, tokenizer, file, "new")
    hf.load_tokens(stock, tiny_tokenizer(), file)
    assert_close(stock.model.state_dict(), model.model.state_dict(), rtol=0, atol=0)


def test_a_shorter_table_gets_only_the_ids_that_it_has(tokenizer, file):
    config = token_sweep.built(tf.Gemma3nForCausalLM).config
    config.vocab_size, config.vocab_size_per_layer_input = WORDS, WORDS - 10
    stock = tf.Gemma3nForCausalLM(config).eval()
    hf.split_tokens(model := copy.deepcopy(stock), [WORDS - 1, 5])
    assert len(snn.leaf(model, "*per_layer.weight:tokens")) == 1
    hf.add_tokens(model, tokenizer, TOKENS)
    assert model.config.vocab_size_per_layer_input == WORDS - 10
    snn.train_only(model, "new", "tokens")
    train(model, MIXED, steps=1)
    hf.save_tokens(model, tokenizer, file)
    hf.load_tokens(stock, tiny_tokenizer(), file)
    assert torch.equal(outputs(stock, MIXED), outputs(model, MIXED))


def test_a_token_that_only_the_embedding_has_keeps_its_row():
    model, tokenizer = token_sweep.built(tf.MllamaForCausalLM), token_sweep.tokenizer()
    tokenizer.add_tokens(["<image>"])
    size = token_sweep.WORDS
    image = model.model.embed_tokens.weight[size].detach().clone()
    hf.add_tokens(model, tokenizer, [f"<{number}>" for number in range(9)])
    assert torch.equal(model.model.embed_tokens.weight[size], image)
    assert (len(model.lm_head.weight), len(model.model.embed_tokens.weight)) == (
        size + 10,
        size + 18,
    )
    with pytest.raises(SliceError, match="in one call, or merge"):
        hf.add_tokens(model, tokenizer, ["<more>"], name="more")
    snn.merge(model)
    assert hf.add_tokens(model, tokenizer, ["<more>"]) == [size + 10]


@pytest.mark.parametrize(("words", "sizes"), [(WORDS, (WORDS + 3, 70)), (70, (WORDS, 73))])
def test_of_two_vocabularies_the_tokenizers_grows(words, sizes):
    options = {"decoder_vocab_size": 70, "share_encoder_decoder_embeddings": False}
    config = tf.MarianConfig(**BART, **options, vocab_size=WORDS, decoder_start_token_id=0)
    model = tf.MarianMTModel(config).eval()
    before = outputs(model, [5, 9])
    hf.add_tokens(model, tiny_tokenizer(words), TOKENS)
    assert (model.config.vocab_size, model.config.decoder_vocab_size) == sizes
    rebuilt = tf.MarianMTModel(model.config).eval()
    rebuilt.load_state_dict(model.state_dict())
    assert_close(outputs(rebuilt, [5, 9])[:, :70], before)


@pytest.mark.parametrize("name", ["llama", "phi"])
@pytest.mark.parametrize("saved", [["lm_head"], ["lm_head", "embed_tokens"]])
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
@pytest.mark.filterwarnings("ignore:Input and output embeddings are no longer tied")
def test_peft_keeps_a_copy_of_the_head(name, saved, tokenizer, file):
    def wrapped():
        return get_peft_model(
            tiny(name), LoraConfig(target_modules=["q_proj"], modules_to_save=saved)
        )

    model = wrapped()
    ids = hf.add_tokens(model, tokenizer, TOKENS)
    hf.split_tokens(model, [7])
    with model.disable_adapter():
        assert_close(outputs(model, [5, 7])[:, :WORDS], outputs(tiny(name), [5, 7]))
    snn.train_only(model, "new")
    assert train(model, MIXED)[0] > train(model, MIXED)[0]
    hf.save_tokens(model, tokenizer, file, "new")
    other = wrapped()
    assert hf.load_tokens(other, tiny_tokenizer(), file) == ids
    assert_close(outputs(other, MIXED), outputs(model, MIXED))
    if name == "phi":
        hf.load_tokens(plain := tiny(name), tiny_tokenizer(), file)
        assert_close(outputs(plain, MIXED), outputs(model, MIXED))
    assert_close(outputs(other.merge_and_unload(), MIXED), outputs(model, MIXED))

    hf.add_tokens(plain := tiny(name), tokenizer := tiny_tokenizer(), TOKENS)
    hf.save_tokens(randomised(plain), tokenizer, file, "new")
    hf.load_tokens(model := wrapped(), tiny_tokenizer(), file)
    assert_close(outputs(model, MIXED), outputs(plain, MIXED))
    with model.disable_adapter():
        assert_close(outputs(model, MIXED), outputs(plain, MIXED))


@pytest.mark.parametrize("name", ["bart", "qwen-two-spare"])
def test_rows_made_in_inference_mode_train_afterwards(name, tokenizer, file):
    model, other = tiny(name), tiny(name)
    with torch.inference_mode():
        hf.add_tokens(model, tokenizer, TOKENS, init="pieces")
        hf.split_tokens(model, [5])
        hf.save_tokens(model, tokenizer, file, "new", "tokens")
        hf.load_tokens(other, tiny_tokenizer(), file)
    for each in (model, other):
        snn.train_only(each, "new", "tokens")
        losses = train(each, MIXED)
        assert losses[-1] < losses[0]


def test_a_model_made_in_inference_mode_takes_tokens_there(tokenizer):
    with torch.inference_mode():
        model = tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER, vocab_size=WORDS))
        hf.add_tokens(model, tokenizer, TOKENS, init="pieces")
        assert outputs(model, MIXED).shape == (5, WORDS + 3)


@pytest.mark.parametrize(
    "name",
    ["CLIPTextModel", "CLIPTextModelWithProjection", "CLIPSegTextModel", "GroupViTTextModel"],
)
def test_clip_pools_at_the_end_of_the_text(name, file):
    def pair():
        tokenizer = tiny_tokenizer()
        tokenizer.eos_token = f"w{WORDS - 1}"
        return copy.deepcopy(stock), tokenizer

    def pooled(model, ids):
        return model(torch.tensor([ids]))[0 if "Projection" in name else 1]

    cls = getattr(tf, name)
    stock = cls(cls.config_class(**COMMON, vocab_size=WORDS)).eval()
    (model, tokenizer), (loaded, fresh) = pair(), pair()
    hf.add_tokens(model, tokenizer, ["<a>"], init={"<a>": "w7"})
    hf.save_tokens(model, tokenizer, file, "new")
    hf.load_tokens(loaded, fresh, file)
    for each in (model, loaded, token_sweep.reopened(model)):
        expected = pooled(stock, [1, 7, 9, WORDS - 1, WORDS - 1])
        assert_close(pooled(each, [1, WORDS, 9, WORDS - 1, WORDS - 1]), expected)


@pytest.mark.parametrize(
    "name",
    [
        "CLIPTextModel",
        "XCLIPTextModel",
        "OwlViTTextModel",
        "Owlv2TextModel",
        "Sam3LiteTextTextModel",
    ],
)
def test_pooling_that_no_field_mends_is_told(name, tokenizer):
    cls = getattr(tf, name)
    model = cls(cls.config_class(**COMMON, vocab_size=WORDS))
    before = state(model, tokenizer)
    with pytest.raises(UserWarning, match="pools its text at the largest id"):
        hf.add_tokens(model, tokenizer, TOKENS)
    assert state(model, tokenizer) == before


def test_an_id_that_the_config_keeps_for_images_is_told(tokenizer):
    model = tiny("qwen-padded")
    model.config.image_token_id = WORDS + 1
    with pytest.raises(UserWarning, match=f"'<b>' gets id {WORDS + 1}.*image_token_id"):
        hf.add_tokens(model, tokenizer, TOKENS)
    assert hf.add_tokens(model, tokenizer, ["<a>", "<image>"]) == [WORDS, WORDS + 1]


def test_whisper_learns_a_language_and_keeps_its_timestamps(file):
    def pair():
        words = ["a", "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
        vocabulary = {word: number for number, word in enumerate(["<|endoftext|>", *words])}
        tokenizer = tf.WhisperTokenizer(vocabulary, [], extra_special_tokens=words[1:])
        tokenizer.add_tokens(["<|0.00|>", "<|0.02|>"])
        sizes = {"vocab_size": 8, "num_mel_bins": 4, "max_source_positions": 4, "eos_token_id": 0}
        torch.manual_seed(0)
        model = tf.WhisperForConditionalGeneration(tf.WhisperConfig(**BART | sizes)).eval()
        model.generation_config = tf.GenerationConfig(
            lang_to_id={"<|en|>": 3},
            task_to_id={"transcribe": 4},
            no_timestamps_token_id=5,
            decoder_start_token_id=2,
            is_multilingual=True,
            eos_token_id=0,
            pad_token_id=0,
        )
        return model, tokenizer

    (model, tokenizer), loaded = pair(), pair()
    with pytest.warns(UserWarning, match="fixed list of languages.*gsw.*split_tokens"):
        assert hf.add_tokens(model, tokenizer, [tf.AddedToken("<|gsw|>", special=True)]) == [8]
    hf.save_tokens(model, tokenizer, file, "new")
    with pytest.warns(UserWarning, match="fixed list of languages"):
        hf.load_tokens(*loaded, file)
    for each, words in ((model, tokenizer), loaded):
        options = {"language": "<|gsw|>", "max_new_tokens": 1, "return_dict_in_generate": True}
        assert each.generate(torch.randn(1, 4, 8), **options).sequences[0, 1] == 8
        assert words.decode([6, 1, 7], decode_with_timestamps=True) == "<|0.00|>a<|0.02|>"
    with pytest.warns(UserWarning, match="timestamp.*'<laugh>'"):
        hf.add_tokens(model, tokenizer, ["<laugh>"], name="more")


def test_other_growth_leaves_the_vocabularys_size_alone():
    model = tf.BertForSequenceClassification(tf.BertConfig(**COMMON, vocab_size=3, num_labels=3))
    snn.grow(model, "classifier", 2, name="classes")
    assert (model.config.num_labels, model.config.vocab_size) == (5, 3)
    snn.grow(model, "*.word_embeddings", 1, name="words")
    assert (model.config.num_labels, model.config.vocab_size) == (5, 4)
