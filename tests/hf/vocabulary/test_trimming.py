"""`trim_vocabulary`: the model and the tokenizer follow the cut.

The truth is the stock model with the stock tokenizer.
"""

import copy
import functools
import json
import unicodedata

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers as tf
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, hf
from tests.hf.models import ARCHITECTURES, BART, COMMON, DECODER, WORDS, outputs, state, tiny
from tests.hf.vocabularies import ENGLISH, GERMAN, encode, opened, pair, reopened
from tests.hf.vocabulary.test_packed_tables import nf4

TEXT = ["w21 w47 w33 w25", "w33 w40"]
trim_to_texts = functools.partial(hf.trim_vocabulary, min_count=1)


def wrapped(model, **special):
    inner = Tokenizer(model)
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def words():
    """Token `i` is the word `w<i>`, but for the characters at 5 to 15, which spell any of them."""
    tokens = [f"w{i}" for i in range(WORDS)]
    tokens[5:16] = ["w", *(f"##{digit}" for digit in range(10))]
    return wrapped(models.WordPiece({t: i for i, t in enumerate(tokens)}, unk_token="w3"))


def llama(tokenizer, **options):
    return tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER | options, vocab_size=len(tokenizer)))


def stock_again(model, folder):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


@pytest.mark.parametrize(
    "kind", ["gpt2", "qwen", "llama", "metaspace", "clip", "cased", "uncased", "unigram"]
)
def test_the_texts_split_as_before_and_any_text_still_encodes(kind, tmp_path):
    (model, tokenizer), (stock, old) = pair(kind), pair(kind)
    kept = trim_to_texts(model, tokenizer, iter(ENGLISH[:1]))
    assert len(kept) == len(tokenizer) == model.config.vocab_size
    assert len(kept) < len(old) or kind == "clip"  # which has only characters
    both = reopened(tokenizer, tmp_path / "new"), reopened(old, tmp_path / "old")
    for trimmed, before in [(tokenizer, old), both]:
        assert trimmed.convert_ids_to_tokens(range(len(kept))) == before.convert_ids_to_tokens(kept)
        assert [kept[i] for i in trimmed.encode(ENGLISH[0])] == before.encode(ENGLISH[0])
        assert [kept[i] for i in trimmed.all_special_ids] == before.all_special_ids
        for text in (*ENGLISH, *GERMAN, "日本 🙂"):
            assert trimmed.decode(encode(trimmed, text)) == before.decode(encode(before, text))
    expected = outputs(stock, old.encode(ENGLISH[0]))[:, kept]
    assert_close(outputs(model, tokenizer.encode(ENGLISH[0])), expected)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_stay_and_the_result_is_a_stock_model(name, tmp_path):
    model, tokenizer, stock = tiny(name), words(), tiny(name)
    stock.get_input_embeddings().requires_grad_(False)
    model.get_input_embeddings().requires_grad_(False)
    kept = trim_to_texts(model, tokenizer, TEXT)
    assert kept[-4:] == [25, 33, 40, 47] and 22 not in kept and len(kept) == len(tokenizer)
    expected = outputs(stock, words().encode(TEXT[0]))
    expected = expected if name == "clip" else expected[:, kept]
    again = stock_again(model, tmp_path)
    for trimmed in (model, again):
        assert_close(outputs(trimmed, tokenizer.encode(TEXT[0])), expected)
    assert repr(model) == repr(again)
    flags = [[(n, p.requires_grad) for n, p in m.named_parameters()] for m in (model, stock)]
    assert flags[0] == flags[1]


def test_min_count_and_keep():
    def kept_words(**options):
        return [i for i in trim_to_texts(tiny("gpt2"), words(), TEXT, **options) if i > 15]

    assert kept_words(min_count=2) == [33]
    assert kept_words(min_count=2, keep=[30, "w31", "w41 w42"]) == [30, 31, 33, 41, 42]
    for keep in ("w30", range(30, 31), np.array([30]), torch.tensor([30]), {30}):
        assert kept_words(min_count=3, keep=keep) == [30]


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_a_token_with_two_merges_is_still_made(ignore_merges):
    vocabulary = {t: i for i, t in enumerate([*"abcd", "bc", "ab", "abc", "cd", "dd"])}
    merges = [("b", "c"), ("a", "b"), ("ab", "c"), ("a", "bc"), ("c", "d")]
    tokenizer = wrapped(models.BPE(vocabulary, merges, ignore_merges=ignore_merges))
    before = tokenizer.tokenize("abcd dd")
    trim_to_texts(llama(tokenizer), tokenizer, ["abcd dd"])
    assert tokenizer.tokenize("abcd dd") == before
    assert tokenizer.tokenize("cd") == ["c", "d"]


@pytest.mark.parametrize("kind", ["wordpiece", "unigram"])
def test_a_character_that_only_a_longer_token_has_still_encodes(kind):
    tokens = ["?", "a", "b", "##a", "##b", "ab", "aé", "ba"]
    if kind == "unigram":
        model = models.Unigram([(token, -9.0 if token == "?" else -1.0) for token in tokens], 0)
    else:
        model = models.WordPiece({t: i for i, t in enumerate(tokens)}, unk_token="?")
    tokenizer = wrapped(model)
    trim_to_texts(llama(tokenizer), tokenizer, ["ab"])
    assert tokenizer.tokenize("aé") == ["aé"] and "ba" not in tokenizer.get_vocab()


def test_a_long_text_counts_whole_whatever_the_tokenizer_truncates_or_drops():
    vocabulary = {t: i for i, t in enumerate([*"abc.\n ", ".\n", "bb", "cc"])}
    inner = Tokenizer(models.BPE(vocabulary, [(".", "\n"), ("b", "b"), ("c", "c")], dropout=1.0))
    inner.enable_truncation(4)
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=inner)
    text = "a " * 16_380 + "bb" + "a" * 9 + ".\n" + "a " * 60_000  # it is cut inside ".\n"
    assert trim_to_texts(llama(tokenizer), copy.deepcopy(tokenizer), [text])[6:] == [6, 7]
    assert trim_to_texts(llama(tokenizer), tokenizer, [text], min_count=2)[6:] == []


def test_decomposed_text_keeps_the_tokens_of_the_composed_text_too():
    tokenizer = wrapped(models.BPE({"a": 0, "b": 1, "é": 2, "aé": 3}, [("a", "é")]))
    trim_to_texts(llama(tokenizer), tokenizer, [unicodedata.normalize("NFD", "aé b")])
    assert tokenizer.tokenize("aé") == ["aé"]


@pytest.mark.parametrize("frame", ["template", "roberta"])
def test_ids_in_the_tokenizer_follow(frame, tmp_path):
    before = words()
    before.add_special_tokens({"pad_token": "w44", "mask_token": "<mask>"})
    before.add_tokens(["<plain>"])
    before.chat_template = "{% for m in messages %}w{{ 20 + 9 }} {{ m.content }} {% endfor %}"
    step = processors.TemplateProcessing("w45 $A w46", None, [("w45", 45), ("w46", 46)])
    step = step if frame == "template" else processors.RobertaProcessing(("w46", 46), ("w45", 45))
    before.backend_tokenizer.post_processor = processors.Sequence([step])
    before.backend_tokenizer.enable_padding(pad_id=44, pad_token="w44")
    tokenizer = copy.deepcopy(before)
    kept = trim_to_texts(llama(tokenizer), tokenizer, TEXT)
    assert kept[tokenizer.backend_tokenizer.padding["pad_id"]] == 44
    texts = ["w21 <mask> <plain> w29", "w33"]
    for trimmed in (tokenizer, reopened(tokenizer, tmp_path)):
        ids = trimmed(texts, padding=True).input_ids
        assert np.array(kept)[ids].tolist() == before(texts, padding=True).input_ids


def test_ids_in_the_configs_follow(tmp_path):
    tokenizer = words()
    model = llama(tokenizer, pad_token_id=44, bos_token_id=45, eos_token_id=[46, 48])
    model.generation_config.update(
        suppress_tokens=[21, 22], bad_words_ids=[[25, 26]], forced_eos_token_id=49
    )
    model.generation_config.sequence_bias = [[[27], 2.0]]
    new = trim_to_texts(model, tokenizer, TEXT).index
    for trimmed in (model, stock_again(model, tmp_path)):
        for config in (trimmed.config, trimmed.generation_config):
            assert (config.pad_token_id, config.bos_token_id) == (new(44), new(45))
            assert config.eos_token_id == [new(46), new(48)]
        assert config.suppress_tokens == [new(21)] and config.forced_eos_token_id == new(49)
        assert config.bad_words_ids == [[new(25), new(26)]]
        assert config.sequence_bias == [[[new(27)], 2.0]]
        assert trimmed.get_input_embeddings().padding_idx == trimmed.model.padding_idx == new(44)
    assert "w22" not in tokenizer.get_vocab()


def test_positions_that_count_from_the_padding_id_stay(tmp_path):
    config = tf.RobertaConfig(**COMMON | {"pad_token_id": 19}, vocab_size=WORDS)
    stock, tokenizer = tf.RobertaForMaskedLM(config).eval(), words()
    model = copy.deepcopy(stock)
    kept = trim_to_texts(model, tokenizer, TEXT)
    expected = outputs(stock, [21, 47, 19])[:, kept]
    assert_close(outputs(stock_again(model, tmp_path), tokenizer.encode("w21 w47 w19")), expected)


def test_whisper_keeps_its_timestamps_and_its_maps_follow():
    sizes = {"num_mel_bins": 4, "max_source_positions": 4, "decoder_start_token_id": 41}
    config = tf.WhisperConfig(**BART, **sizes, vocab_size=WORDS + 5, begin_suppress_tokens=[33])
    model = tf.WhisperForConditionalGeneration(config)
    settings = model.generation_config
    settings.lang_to_id, settings.task_to_id = {"<|de|>": 42}, {"transcribe": 43}
    settings.forced_decoder_ids, settings.no_timestamps_token_id = [[1, None], [40, 43]], 49
    kept = trim_to_texts(model, words(), TEXT)
    assert kept[settings.no_timestamps_token_id :] == list(range(49, 55))
    assert kept[settings.lang_to_id["<|de|>"]] == 42
    assert settings.forced_decoder_ids == [[1, None], [40, kept.index(43)]]
    assert settings.task_to_id == {"transcribe": kept.index(43)}
    assert model.proj_out.out_features == model.config.vocab_size == len(kept)


def test_whispers_tokenizer_counts_timestamps_from_their_new_place():
    vocabulary = {t: i for i, t in enumerate(["a", "b", "ab", "ba", "<|endoftext|>"])}
    tokenizer = opened("WhisperTokenizer", vocabulary, [("a", "b"), ("b", "a")])
    tokenizer.add_tokens(["<|0.00|>"])
    assert tokenizer.timestamp_ids()[0] == 5
    trim_to_texts(llama(tokenizer), tokenizer, ["ab"])
    assert tokenizer.timestamp_ids()[0] == 4


def test_a_translation_tokenizer_keeps_its_languages_and_saves_no_old_file(tmp_path):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b", "▁ab", "▁ba", "en_XX", "de_DE"]
    inner = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 3))
    inner.normalizer, inner.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    inner.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "sentencepiece.bpe.model").write_text("the old pieces")
    tokenizer = tf.MBartTokenizerFast.from_pretrained(tmp_path, tgt_lang="de_DE")
    before = copy.deepcopy(tokenizer)
    kept = trim_to_texts(llama(tokenizer), tokenizer, ["ba"])
    assert kept[tokenizer.lang_code_to_id["de_DE"]] == before.lang_code_to_id["de_DE"]
    assert [kept[i] for i in tokenizer.suffix_tokens] == before.suffix_tokens
    for trimmed in (tokenizer, reopened(tokenizer, tmp_path / "new")):
        for side in ("text", "text_target"):
            ids = trimmed(**{side: "ba"}).input_ids
            assert [kept[i] for i in ids] == before(**{side: "ba"}).input_ids
    assert not list(tmp_path.glob("new/*.model"))


def test_an_encoder_with_its_own_vocabulary_is_left_alone():
    encoder = tf.BertConfig(**COMMON | {"pad_token_id": 21}, vocab_size=90)
    decoder = tf.BertConfig(**COMMON | {"pad_token_id": 44}, vocab_size=WORDS)
    config = tf.EncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    config.decoder_start_token_id = 45
    model = tf.EncoderDecoderModel(config)
    kept = trim_to_texts(model, words(), TEXT)
    assert (model.config.encoder.vocab_size, model.config.encoder.pad_token_id) == (90, 21)
    assert model.encoder.get_input_embeddings().padding_idx == 21
    assert kept[model.config.decoder.pad_token_id] == 44
    assert kept[model.config.decoder_start_token_id] == 45


@pytest.mark.parametrize("reopens", [False, True])
def test_the_result_is_a_new_base(reopens, base, folder, tmp_path):
    tiny("llama-untied").save_pretrained(base)
    model, tokenizer = tf.AutoModelForCausalLM.from_pretrained(base), words()
    hf.add_tokens(model, tokenizer, ["<first>"])
    hf.save(model, tokenizer, folder)
    model, tokenizer = hf.load(folder)
    snn.merge(model)
    trim_to_texts(model, tokenizer, TEXT)
    hf.export_merged(model, tokenizer, small := tmp_path / "small")
    model = tf.AutoModelForCausalLM.from_pretrained(small) if reopens else model
    ids = hf.add_tokens(model, tokenizer, ["<second>"])
    hf.save(model, tokenizer, folder)
    named = json.loads((folder / "slicenn.json").read_text())["base"]["name"]
    assert named == (str(small) if reopens else None)
    loaded, loaded_tokenizer = hf.load(folder, base=None if reopens else small)
    assert loaded_tokenizer.get_vocab() == tokenizer.get_vocab()
    assert_close(outputs(loaded, [4, *ids]), outputs(model, [4, *ids]))
    held = safetensors.torch.load_file(folder / "regions.safetensors")
    assert sum(t.numel() for t in held.values() if t.is_floating_point()) < 100  # a few rows
    with pytest.raises(SliceError):
        hf.load(folder, base=base)


def test_an_optimizer_from_before_is_noticed():
    model = tiny("gpt2")
    optimizer = torch.optim.SGD(model.parameters())
    trim_to_texts(model, words(), TEXT)
    with pytest.warns(UserWarning, match="wte"):
        optimizer.step()


def test_the_model_keeps_its_mode_and_settings():
    """A pass on a short text makes BigBird give up its sparse attention."""
    model = tf.BigBirdForMaskedLM(tf.BigBirdConfig(**COMMON, vocab_size=WORDS))
    trim_to_texts(model, words(), TEXT)
    assert model.bert.attention_type == "block_sparse"
    assert all(module.training for module in model.modules())


def test_quantized_layers_stay_and_a_quantized_table_is_refused():
    model, floats = nf4(tiny("llama-untied"), head=False)
    kept = trim_to_texts(model, tokenizer := words(), TEXT)
    assert_close(outputs(model, tokenizer.encode("w47 w21")), outputs(floats, [47, 21])[:, kept])
    with pytest.raises(SliceError, match=r"lm_head\.weight: it is quantized"):
        trim_to_texts(nf4(tiny("llama-untied"))[0], words(), TEXT)


@pytest.mark.parametrize("labels", [1, 3])
def test_a_classifier_or_reranker_gives_the_same_scores(labels):
    config = tf.BertConfig(**COMMON, vocab_size=WORDS, num_labels=labels)
    stock, tokenizer = tf.BertForSequenceClassification(config).eval(), words()
    trim_to_texts(model := copy.deepcopy(stock), tokenizer, TEXT)
    assert_close(outputs(model, tokenizer.encode("w47 w21")), outputs(stock, [47, 21]))


def sentence_encoder(folder):
    """A SentenceTransformer whose prompt has a word that `TEXT` lacks."""
    tokenizer = words()
    tokenizer.pad_token = "w0"
    tokenizer.save_pretrained(folder)
    tf.BertModel(tf.BertConfig(**COMMON, vocab_size=WORDS)).save_pretrained(folder)
    return SentenceTransformer(str(folder), device="cpu", prompts={"query": "w30 "})


@pytest.mark.parametrize("is_its_own", [True, False])
def test_a_sentence_transformer_embeds_as_before_with_its_prompts(is_its_own, base):
    model = sentence_encoder(base)
    expected = model.encode(TEXT, prompt_name="query")
    tokenizer = model.tokenizer if is_its_own else tf.AutoTokenizer.from_pretrained(base)
    kept = trim_to_texts(model, tokenizer, TEXT)
    assert len(kept) == len(tokenizer) == len(model.tokenizer) < WORDS
    assert_close(model.encode(TEXT, prompt_name="query"), expected)


class Hashing(tf.LlamaForCausalLM):
    def forward(self, input_ids, **options):
        embeddings = self.model.embed_tokens(input_ids) + (input_ids % 7)[..., None]
        return super().forward(inputs_embeds=embeddings, **options)


def with_regions():
    hf.split_tokens(model := tiny("llama"), [4])
    return model


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"texts": []}, "empty"),
        ({"texts": ["corpus.txt"]}, "name of a file"),
        ({"texts": ["w21", None]}, "NoneType"),
        ({"min_count": -1}, "min_count"),
        ({"size": 20.0}, "size is 20.0"),
        ({"size": 3}, "The least is 15"),
        ({"keep": [WORDS]}, "ids from 0 to 49"),
        ({"keep": [True]}, "keep holds"),
        ({"keep": None}, "keep holds"),
        ({"tokenizer": tf.ByT5Tokenizer}, "written in Python"),
        ({"tokenizer": lambda: wrapped(models.WordLevel({"a": 0}, "a"))}, "is WordLevel"),
        ({"tokenizer": lambda: pair("gpt2")[1]}, "model's own tokenizer"),
        ({"model": lambda: llama(range(5000))}, "before any trimming"),
        ({"model": with_regions}, r"merge\(model\)"),
        ({"model": lambda: peft.get_peft_model(tiny("llama"), peft.LoraConfig())}, "adapter"),
        ({"model": lambda: Hashing(tiny("llama").config)}, "computes with the ids"),
    ],
)
def test_a_refusal_changes_nothing(changes, message):
    arguments = {"model": lambda: tiny("llama"), "tokenizer": words, "texts": TEXT} | changes
    model, tokenizer = arguments.pop("model")(), arguments.pop("tokenizer")()
    before = state(model, tokenizer)
    with pytest.raises(SliceError, match=message):
        trim_to_texts(model, tokenizer, **arguments)
    assert state(model, tokenizer) == before
