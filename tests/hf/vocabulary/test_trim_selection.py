"""Which tokens `trim_vocabulary` keeps: by script, by size, and for text as a model meets it."""

import copy
import functools
import io
import itertools

import pytest
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from slicenn import SliceError, hf
from tests.hf.vocabularies import ENGLISH, encode, pair
from tests.hf.vocabulary.test_trimming import TEXT, llama, words, wrapped

# For each language, a text to trim on, and another that shares hardly a word with it.
LANGUAGES = {
    "German": ("Der Müller wohnt in Köln.", "Über Brücken läuft José, 2024 mal!"),
    "Russian": ("Мельник живёт у моста.", "Певица купила iPhone, 2024 штуки!"),  # noqa: RUF001
    "Chinese": ("磨坊主住在桥边。", "歌手买了 iPhone 手机。"),
    "Japanese": ("粉屋は橋のそばに住んでいる。", "シンガーがコーヒーを飲む。"),
    "Greek": ("Ψάχνω μύλους.", "Δεν ξέρω πότε."),
}
CODE = "def f(x):\n    if x:\n        return 1\n\n\n    return [\n        x,\n    ]\n"


@functools.cache
def multilingual(kind):
    corpus = [CODE, "Stop it. Stop it.", *(text for texts in LANGUAGES.values() for text in texts)]
    if kind == "bytes":
        inner = Tokenizer(models.BPE())
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    elif kind == "wordpiece":
        inner = Tokenizer(models.WordPiece())
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(special_tokens=["[UNK]"], show_progress=False)
    else:
        spelled = [f"▁{word}" for text in corpus for word in text.split()]
        pieces = sorted({w[at : at + n] for w in spelled for n in (1, 3) for at in range(len(w))})
        inner = Tokenizer(models.Unigram([(piece, -1.0) for piece in ["<unk>", *pieces]], 0))
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        return tf.PreTrainedTokenizerFast(tokenizer_object=inner)
    inner.train_from_iterator(corpus, trainer)
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner)


def trimmed(stock, texts, **options):
    tokenizer = copy.deepcopy(stock)
    hf.trim_vocabulary(llama(tokenizer), tokenizer, texts, **options)
    return tokenizer


def languages_that_split_as_before(stock, tokenizer):
    unseen = {language: texts[1] for language, texts in LANGUAGES.items()}
    return {name for name, t in unseen.items() if tokenizer.tokenize(t) == stock.tokenize(t)}


@pytest.mark.parametrize("kind", ["bytes", "wordpiece", "unigram"])
@pytest.mark.parametrize(
    ("language", "unchanged"),
    [
        ("German", {"German"}),
        ("Russian", {"Russian", "German"}),
        ("Chinese", {"Chinese", "German"}),
        ("Japanese", {"Japanese", "Chinese", "German"}),
    ],
)
def test_by_default_only_text_in_other_scripts_splits_otherwise(kind, language, unchanged):
    stock = multilingual(kind)
    tokenizer = trimmed(stock, [LANGUAGES[language][0]])
    assert languages_that_split_as_before(stock, tokenizer) == unchanged
    for _, text in LANGUAGES.values():
        assert tokenizer.decode(encode(tokenizer, text)) == stock.decode(encode(stock, text))


@pytest.mark.parametrize(
    ("copies", "foreign", "unchanged"),
    [
        (1, "Der Winkel π ist 3 μm.", {"German"}),
        (1000, "Ψάχνω", {"German"}),
        (100, LANGUAGES["Greek"][0], {"German", "Greek"}),
    ],
)
def test_a_stray_letter_or_word_keeps_its_tokens_but_not_its_script(copies, foreign, unchanged):
    stock = multilingual("bytes")
    tokenizer = trimmed(stock, [*[LANGUAGES["German"][0]] * copies, foreign])
    assert languages_that_split_as_before(stock, tokenizer) == unchanged
    assert tokenizer.tokenize(foreign) == stock.tokenize(foreign)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "cased", "t5"])
def test_every_size_from_the_least_is_met_exactly(kind):
    stock = pair(kind)[1]
    with pytest.raises(SliceError, match=r"The least is \d+\.$") as refusal:
        trimmed(stock, ENGLISH[:1], size=1)
    least = int(str(refusal.value).split()[-1].rstrip("."))
    with pytest.raises(SliceError, match="too small"):
        trimmed(stock, ENGLISH[:1], size=least - 1)
    for size in (least, least + 1, least + 7, len(stock) - 3, len(stock) + 9):
        tokenizer = trimmed(stock, ENGLISH[:1], size=size)
        assert len(tokenizer) == min(size, len(stock))
        for text in ENGLISH:
            assert tokenizer.decode(encode(tokenizer, text)) == stock.decode(encode(stock, text))
        if size > len(stock) - 4:
            assert tokenizer.tokenize(ENGLISH[0]) == stock.tokenize(ENGLISH[0])


def test_a_size_takes_what_must_stay_then_the_frequent_then_the_likely():
    def kept_words(size, **options):
        tokenizer = words()
        kept = hf.trim_vocabulary(llama(tokenizer), tokenizer, TEXT, keep=45, size=size, **options)
        return [i for i in kept if i > 15]

    assert kept_words(16) == [45]
    assert kept_words(17) == [33, 45]
    assert kept_words(23) == [16, 21, 25, 33, 40, 45, 47]  # and w4, which is likelier still
    assert kept_words(23, min_count=2) == [33, 45]


def test_the_likeliest_are_those_of_the_best_score_in_the_texts_letters():
    scores = {"ab": -3, "ba": -2, "ψω": -1, "жд": -5, "дж": -4, "жж": -8, "éa": -1}
    letters = dict.fromkeys(["?", *"abéψωжд"], -9)
    stock = wrapped(models.Unigram(list((letters | scores).items()), 0))
    joined = [trimmed(stock, ["жж дд"], size=8 + n).get_vocab().keys() for n in range(8)]
    order = [set(now - before).pop() for before, now in itertools.pairwise(joined)]
    assert order == ["жж", "дж", "жд", "ba", "ab", "éa", "ψω"]


def test_placeholders_are_the_last_to_fill_a_size():
    tokens = ["?", "a", "b", "[unused0]", *(f"##{c}" for c in "abunsed0]"), "[", "ab", "ba"]
    stock = wrapped(models.WordPiece({t: i for i, t in enumerate(tokens)}, unk_token="?"))
    tokenizer = trimmed(stock, ["ab"], size=len(tokens) - 1)
    assert tokenizer.get_vocab().keys() == set(tokens) - {"[unused0]"}


@pytest.mark.parametrize("lines", [io.StringIO, str.splitlines], ids=["file", "without ends"])
def test_a_files_lines_split_as_before_when_they_are_read_as_one_text(lines):
    stock = multilingual("bytes")
    assert any("ĊĠ" in token for token in stock.tokenize(CODE))  # a line end with its indent
    assert trimmed(stock, lines(CODE), min_count=1).tokenize(CODE) == stock.tokenize(CODE)


def test_a_text_splits_as_before_after_a_space_as_whisper_writes_it():
    stock = multilingual("bytes")
    tokenizer = trimmed(stock, ["Stop it."], min_count=1)
    assert tokenizer.tokenize(" Stop it.") == ["ĠStop", "Ġit", "."]
