"""The texts that a user gives a vocabulary verb: checking, chunking and encoding them."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping

from slicenn._core.errors import SliceError
from slicenn._core.tokenizer.aliases import Tokenizer

_CHUNK = 2**15  # characters that are tokenized at a time
_WORD_END = re.compile(r"\S(?=\s)")
_DATA_FILE = re.compile(
    r".{1,255}\.(txt|text|md|csv|tsv|jsonl?|ndjson|parquet|arrow|gz|zip)", re.IGNORECASE
)
# It starts as a path does, or is names with slashes between them.
_PATH = re.compile(r"(~|\.\.?|[A-Za-z]:)?[/\\]\S+|[\w.*-]+([/\\][\w.*-]+)+[/\\]?", re.ASCII)


def each_text(texts: Iterable[str], argument: str = "texts") -> Iterator[str]:
    """Yield the strings in `texts`, which is read once. A single string is one text.

    Whatever is no text is refused, in a message that calls it `argument`. Texts that are all
    blank, or all names of files, are refused only at their end, so read them all before changing
    anything.
    """
    is_table = hasattr(texts, "columns")  # iterating over a data frame gives its columns' names
    if is_table or isinstance(texts, bytes | Mapping) or not isinstance(texts, Iterable):
        raise _not_text(f"{argument} is a {type(texts).__name__}")
    if isinstance(texts, str) and _PATH.fullmatch(texts):  # in a list, "km/h" is a word to learn
        raise _only_a_name(argument, texts)
    return _checked([texts] if isinstance(texts, str) else texts, argument)


def encode_each(tokenizer: Tokenizer, texts: Iterable[str]) -> list[list[int]]:
    """The ids of each text, with no special tokens around them."""
    texts = list(texts)
    if not texts:
        return []
    options = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
    return tokenizer(texts, **options)["input_ids"]


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise SliceError(
            f"{text[max(error.start - 20, 0) : error.end]!r} is not valid Unicode. Read the text "
            "with its right encoding."
        ) from error


def chunks(text: str) -> Iterator[str]:
    """Cut a long text between words, since a tokenizer takes many times its size in memory."""
    start = 0
    while start < len(text):
        end = _WORD_END.search(text, start + _CHUNK, start + 2 * _CHUNK)
        stop = start + 2 * _CHUNK if end is None else end.end()
        yield text[start:stop]
        start = stop


def composed(text: str) -> str:
    """The text as it is typed, if it was saved with its accents apart from their letters (NFD).

    NFC also takes apart some letters that keyboards give whole, as in Bengali. So a text that it
    does not shorten stays as it is.
    """
    normal = unicodedata.normalize("NFC", text)
    return normal if len(normal) < len(text) else text


def _checked(texts: Iterable[object], argument: str) -> Iterator[str]:
    file_name, has_text = None, False
    for text in texts:
        if not isinstance(text, str):
            raise _not_text(f"{argument} holds a {type(text).__name__}")
        check_unicode(text)
        text = text.removeprefix("\ufeff")  # a byte-order mark
        if not has_text and text.strip():
            if os.path.exists(text) or _DATA_FILE.fullmatch(text):
                file_name = file_name or text
            else:
                has_text = True
        yield text
    if has_text:
        return
    if file_name is not None:
        raise _only_a_name(argument, file_name)
    raise SliceError(f"{argument} is empty, or was used up already. Give some text.")


def _only_a_name(argument: str, name: str) -> SliceError:
    return _not_text(f"{argument} has no text, only the name of a file, such as {name!r}")


def _not_text(cause: str) -> SliceError:
    return SliceError(
        f"{cause}. Give strings: a list, a file opened as text, or one column of a data set."
    )
