"""The text files that a command reads: plain text, JSON Lines and CSV."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from slicenn._core.errors import SliceError, about, listing

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_CSV = (".csv", ".tsv")
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20  # above the header of a CSV file
_LONGEST_LINE = 2**16  # characters; a longer line of plain text is read in parts
_LONGEST_CELL = 2**31 - 1
# What "surrogateescape" makes of a byte that is no UTF-8, and the zeros of UTF-16 or binary data.
_UNDECODABLE = re.compile("[\0\udc80-\udcff]")
_EMPTY = "it holds no text. Name a file that does."


class TextFiles:
    """The texts in some UTF-8 files. Each iteration reads the files again, a line at a time.

    A text is a line of a plain file without its line end, or the `column` of a record in a JSON
    Lines or CSV file. A file's suffix says which it is. Blank texts are left out.

    Raises:
        SliceError: With the file's name, and the line's number if there is one. The start of each
            file is read at once, so that most faults show before any slow work.
    """

    def __init__(self, paths: Iterable[Path], column: str | None = None) -> None:
        self.paths, self.column = list(paths), column
        has_columns = any(path.suffix.lower() in _JSON_LINES + _CSV for path in self.paths)
        if column is not None and not has_columns:
            raise SliceError(
                f"--column is for files that end in {listing(_JSON_LINES + _CSV)}. Rename the "
                "file, or leave --column out."
            )
        for path in self.paths:
            next(self._read(path))

    def __iter__(self) -> Iterator[str]:
        return self.texts_in(self.paths)

    def texts_in(self, paths: Iterable[Path]) -> Iterator[str]:
        """The texts in some of the files."""
        for path in paths:
            yield from self._read(path)

    def _read(self, path: Path) -> Iterator[str]:
        with about(str(path)):
            if not path.is_file():
                cause = "it is a folder or a pipe" if path.exists() else "there is no such file"
                raise SliceError(f"{cause}. Name a text file.")
            if path.suffix.lower() in _JSON_LINES:
                texts = _json_values(path, self.column)
            elif path.suffix.lower() in _CSV:
                texts = _csv_cells(path, self.column)
            else:
                texts = _plain_lines(path)
            filled = filter(str.strip, texts)
            first = next(filled, None)
            if first is None:
                raise SliceError(_EMPTY)
            yield first
            yield from filled


def _lines(path: Path, limit: int = -1) -> Iterator[str]:
    """A file's lines, each ending in "\\n" if in anything, and cut after `limit` characters."""
    number = 1
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        while line := file.readline(limit):
            if found := _UNDECODABLE.search(line):
                byte = found[0].encode(errors="surrogateescape")[0]
                raise SliceError(
                    f"line {number} is not UTF-8 text: it has the byte {byte:#04x}. Save the file "
                    "as UTF-8."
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
    yield last_word


def _json_values(path: Path, column: str | None) -> Iterator[str]:
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise SliceError(f"line {number} is no JSON object. Write one object on each line.")
        if column not in record:
            raise _no_column(column, number, record)
        if not isinstance(record[column], str | None):
            raise SliceError(
                f"line {number} has a {type(record[column]).__name__} as its {column!r}. Give "
                "--column a field that holds text."
            )
        yield record[column] or ""


def _csv_cells(path: Path, column: str | None) -> Iterator[str]:
    csv.field_size_limit(_LONGEST_CELL)
    lines = _lines(path)
    header_line, delimiter, names = _csv_header(lines, column)
    place = names.index(column or "")
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = header_line + 1  # of the line on which the next row starts
    try:
        for row in rows:
            if any(row[len(names) :]):
                raise csv.Error("it has more cells than the header")
            yield from row[place : place + 1]
            number = header_line + rows.line_num + 1
    except csv.Error as error:
        raise SliceError(
            f"line {number} is not valid CSV ({error}). Put quotes around each text that holds "
            f"{delimiter!r} or a quote, and double the quotes inside it."
        ) from error


def _csv_header(lines: Iterator[str], column: str | None) -> tuple[int, str, list[str]]:
    """Read up to the line that names `column`. Returns its number, its delimiter and its names."""
    first: tuple[int, list[str]] | None = None
    for number, line in enumerate(itertools.islice(lines, _MOST_TITLE_LINES), 1):
        delimiter = max(_DELIMITERS, key=line.count)
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        names = [cell.strip() for cell in cells]
        if column and names.count(column) > 1:
            raise SliceError(f"line {number} names {column!r} twice. Rename one of them.")
        if column in names:
            return number, delimiter, names
        if first is None and any(names):
            first = number, names
    raise SliceError(_EMPTY) if first is None else _no_column(column, *first)


def _no_column(column: str | None, number: int, names: Iterable[str]) -> SliceError:
    cause = "has columns" if column is None else f"has no column {column!r}"
    return SliceError(
        f"line {number} {cause}. Give --column the one that holds the text: {listing(names)}."
    )
