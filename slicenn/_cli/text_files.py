"""The text files that a command reads: plain text, JSON, CSV and TSV."""

from __future__ import annotations

import contextlib
import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from slicenn._core.errors import SliceError, about, listing

_JSON = (".jsonl", ".ndjson", ".json")
# A header of one name gets the first. So a CSV file of one column is split at nothing it holds.
_DELIMITERS = {".csv": "\x1f,;\t|", ".tsv": "\t,;|"}
_WITH_COLUMNS = (*_JSON, *_DELIMITERS)
_MOST_TITLE_LINES = 20  # above the header of a table
_LONGEST_LINE = 2**16  # characters; a longer line of plain text is read in parts
# What "surrogateescape" makes of a byte that is no UTF-8, and the zeros of UTF-16 or binary data.
_UNDECODABLE = re.compile("[\0\udc80-\udcff]")
_EMPTY = "it holds no text. Name a file that does."

Columns = Sequence[str | None]


class TextFiles:
    """The texts in some UTF-8 files. Each iteration reads the files again.

    A text is a line of a plain file without its line end, or the `column` of a record in a JSON,
    CSV or TSV file. A file's suffix says which it is. Blank texts are left out.

    Raises:
        SliceError: With the file's name, and the line's number if there is one. The start of each
            file is read at once, so that most faults show before any slow work.
    """

    def __init__(self, paths: Iterable[Path], column: str | None = None) -> None:
        self.paths, self.column = list(paths), column
        if column is not None and not any(p.suffix.lower() in _WITH_COLUMNS for p in self.paths):
            raise SliceError(
                f"--column is for files that end in {listing(_WITH_COLUMNS)}. Rename the file, "
                "or leave --column out."
            )
        for path in self.paths:
            if not any(self.texts_in([path])):
                raise SliceError(f"{path}: {_EMPTY}")

    def __iter__(self) -> Iterator[str]:
        return self.texts_in(self.paths)

    def texts_in(self, paths: Iterable[Path]) -> Iterator[str]:
        """The texts in some of the files."""
        return (text for (text,) in _records(paths, [self.column]) if text.strip())

    def running_text(self, paths: Iterable[Path] | None = None) -> Iterator[str]:
        """The texts with the blank ones, since a tokenizer may join a run of line ends."""
        return (text for (text,) in _records(self.paths if paths is None else paths, [self.column]))

    def pairs_in(self, paths: Iterable[Path], other_column: str) -> Iterator[tuple[str, str]]:
        """Each text with another column of its record. A pair with a blank side is left out."""
        pairs = _records(paths, [self.column, other_column])
        return ((text, other) for text, other in pairs if text.strip() and other.strip())


def _records(paths: Iterable[Path], columns: Columns) -> Iterator[list[str]]:
    for path in paths:
        with about(str(path)):
            if not path.is_file():
                cause = "it is a folder or a pipe" if path.exists() else "there is no such file"
                raise SliceError(f"{cause}. Name a text file.")
            if path.suffix.lower() in _WITH_COLUMNS:
                read = _json_records if path.suffix.lower() in _JSON else _table_rows
                yield from read(path, columns)
            elif len(columns) == 1:
                yield from ([line] for line in _plain_lines(path))
            else:
                raise SliceError("plain text has no columns. Put the pairs in a TSV file.")


def _lines(path: Path, limit: int = -1) -> Iterator[str]:
    """A file's lines, each ending in "\\n" if in anything, and cut after `limit` characters."""
    number = 1
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        while line := file.readline(limit):
            if _UNDECODABLE.search(line):
                raise SliceError(
                    f"line {number} is not UTF-8, or has a NUL. Save it as UTF-8 text."
                )
            number += line.endswith("\n")
            yield line.removeprefix("\ufeff")  # files that were joined have a mark each


def _plain_lines(path: Path) -> Iterator[str]:
    last_word = ""
    for part in _lines(path, _LONGEST_LINE):
        text, last_word = last_word + part, ""
        if not part.endswith("\n") and len(part) >= _LONGEST_LINE - 1 and " " in part:
            cut = text.rindex(" ")  # the line goes on, and so may its last word
            text, last_word = text[:cut], text[cut:]
        yield text.removesuffix("\n")
    yield from filter(None, [last_word])


def _json_records(path: Path, columns: Columns) -> Iterator[list[str]]:
    """Read JSON Lines one at a time, or else one array whole."""
    lines = ((number, line) for number, line in enumerate(_lines(path), 1) if line.strip())
    for number, line in lines:
        is_array = line.lstrip().startswith("[")
        try:
            value = json.loads("".join(_lines(path)) if is_array else line)
        except (ValueError, RecursionError) as error:
            cause = f"it is no JSON array ({error})" if is_array else f"line {number} is no JSON"
            raise SliceError(f"{cause}. Write one array, or one object on each line.") from error
        if is_array:
            yield from (_fields(item, columns, f"item {n}") for n, item in enumerate(value, 1))
            return
        yield _fields(value, columns, f"line {number}")


def _fields(record: object, columns: Columns, where: str) -> list[str]:
    values = [record]
    if isinstance(record, dict):
        values = [record[_name_of(column, record, where)] for column in columns]
    if len(values) < len(columns) or not all(isinstance(value, str | None) for value in values):
        kinds = " and a ".join(type(value).__name__ for value in values)
        raise SliceError(f"{where} has a {kinds}. Name columns that hold text.")
    return [str(value or "") for value in values]


def _table_rows(path: Path, columns: Columns) -> Iterator[list[str]]:
    start, delimiter, names = _header(path, columns[0])
    places = [names.index(_name_of(column, names, f"line {start}")) for column in columns]
    csv.field_size_limit(2**31 - 1)

    def rows(is_quoted: bool) -> Iterator[list[str]]:
        lines, quote = itertools.islice(_lines(path), start, None), '"' if is_quoted else None
        return csv.reader(
            lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True
        )

    is_quoted = delimiter != "\t"
    if not is_quoted:  # Spreadsheets quote a TSV, and corpora do not.
        with contextlib.suppress(csv.Error):
            quoted, bare = (Counter(map(len, filter(any, rows(q)))) for q in (True, False))
            joins_rows = quoted != bare and set(bare) == {len(names)}
            is_quoted = not joins_rows or any('""' in line for line in _lines(path))
    number = start + 1  # of the line on which the next row starts
    try:
        for row in rows(is_quoted):
            if any(row[len(names) :]):
                raise csv.Error("it has more cells than the header")
            yield [row[place] if place < len(row) else "" for place in places]
            number += 1 + "".join(row).count("\n")
    except csv.Error as error:
        raise SliceError(
            f"line {number} is not valid CSV ({error}). Put quotes around each text that holds "
            "the delimiter or a quote, and double the quotes inside it."
        ) from error


def _header(path: Path, column: str | None) -> tuple[int, str, list[str]]:
    """The number, delimiter and names of the first line that names `column`, or names anything."""
    headers = [
        (number, delimiter, [name.strip() for name in names])
        for number, line in enumerate(itertools.islice(_lines(path), _MOST_TITLE_LINES), 1)
        for delimiter in _DELIMITERS[path.suffix.lower()]
        for names in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        if line.strip()
    ]
    if not headers:
        raise SliceError(_EMPTY)
    return max(headers, key=lambda h: (bool(_matches(column, h[2])), -h[0], len(h[2])))


def _matches(column: str | None, names: Collection[str]) -> list[str]:
    """The names that spell `column`, or if there are none, that do so in another letter case."""
    exact = [name for name in names if name == column]
    return exact or [name for name in names if column and name.casefold() == column.casefold()]


def _name_of(column: str | None, names: Collection[str], where: str) -> str:
    matches = _matches(column, names)
    if len(matches) > 1:
        raise SliceError(f"{where} names {column!r} twice. Rename one of them.")
    if not matches:
        cause = "columns. Give --column" if column is None else f"no column {column!r}. Name"
        raise SliceError(f"{where} has {cause} one of {listing(names)}.")
    return matches[0]
