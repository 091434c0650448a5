"""The texts that a user gives a vocabulary verb: checking them, and cutting up long ones."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping

from slicenn._core.errors import SliceError
from slicenn._core.tokenizer.round_trip import check_unicode

_CHUNK = 2**15  # characters that are tokenized at a time
_WORD_END = re.compile(r"\S(?=\s)")
_LONGEST_NAME = 255
_FILE_NAME = re.compile(
    r"""
      (~|\.\.?|[A-Za-z]:)?[/\\]\S+        # it starts as a path does
    | [\w.*-]+([/\\][\w.*-]+)+[/\\]?      # it is names with slashes between them
    | \S+\.[A-Za-z]\w{0,6}                # it ends with a suffix
    | .+\.(?i:txt|text|md|csv|tsv|jsonl?) # it has spaces, and the suffix of a text file
    """,
    re.VERBOSE | re.ASCII,
)


def each_text(texts: Iterable[str], argument: str = "texts") -> Iterator[str]:
    """Yield the strings in `texts`, which is read once. A single string is one text.

    Whatever is no text is refused, in a message that calls it `argument`. Texts that are all
    blank, or all names of files, are refused only at their end, so read them all before changing
    anything.
    """
    is_table = hasattr(texts, "columns")  # iterating over a data frame gives its columns' names
    if is_table or isinstance(texts, bytes | Mapping) or not isinstance(texts, Iterable):
        raise _not_text(f"{argument} is a {type(texts).__name__}")
    return _checked([texts] if isinstance(texts, str) else texts, argument)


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
    file_name, found_text = None, False
    for text in texts:
        if not isinstance(text, str):
            raise _not_text(f"{argument} holds a {type(text).__name__}")
        check_unicode(text)
        text = text.removeprefix("\ufeff")  # a byte-order mark
        if not found_text and text.strip():
            if _names_a_file(text):
                file_name = file_name or text
            else:
                found_text = True
        yield text
    if found_text:
        return
    if file_name is not None:
        raise _not_text(f"{argument} has no text, only the name of a file, such as {file_name!r}")
    raise SliceError(f"{argument} is empty, or was used up already. Give some text.")


def _names_a_file(text: str) -> bool:
    """Whether a string is the path of a file or folder, or looks like one that was mistyped."""
    return os.path.exists(text) or (len(text) <= _LONGEST_NAME and bool(_FILE_NAME.fullmatch(text)))


def _not_text(cause: str) -> SliceError:
    return SliceError(
        f"{cause}. Give strings: a list, a file opened as text, or one column of a data set."
    )
