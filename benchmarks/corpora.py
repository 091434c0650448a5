"""Write the text that the teaching benchmarks train on, from public data under one folder.

    python -m benchmarks.corpora DATA german > german.txt

DATA holds, at any depth: `de-en`, the Ding dictionary (Debian's trans-de-en, GPL-2+); NTREX's news
(github.com/MicrosoftTranslator/NTREX, CC BY-SA 4.0); LASER's `data/tatoeba/v1`
(github.com/facebookresearch/LASER, from Tatoeba, CC BY 2.0); and Debian's fortunes-es.
"""

import argparse
import re
from pathlib import Path

from benchmarks.german import sentences

NOTE = re.compile(r"\s*(\[[^]]*\]|\{[^}]*\}|\([^)]*\)|<[^>]*>|/[^/ ]+/)")


def find(data, pattern):
    files = sorted(file for file in Path(data).rglob(pattern) if file.is_file())
    if not files:
        raise SystemExit(f"{data} has no {pattern}. See benchmarks/corpora.py.")
    return files


def lines_of(data, pattern):
    return find(data, pattern)[0].read_text(encoding="utf-8").splitlines()


def news(data, language):
    return lines_of(data, f"newstest2019-{'src' if language == 'eng' else 'ref'}.{language}.txt")


def tatoeba(data, language):
    """Some sentences, and their English."""
    return [lines_of(data, f"tatoeba.{language}-eng.{side}") for side in (language, "eng")]


def german(data, _):
    return dict(sentences(find(data, "de-en")[0]))


def german_pairs(data, _):
    """Each entry of Ding whose German is a sentence of 3 to 24 words, without its notes."""
    pairs = {"de": "en"}
    for line in lines_of(data, "de-en"):
        for both in zip(*(side.split(" | ") for side in line.split(" :: ")), strict=False):
            text, english = (NOTE.sub("", s).partition(";")[0].strip() for s in (*both, "")[:2])
            if english and re.fullmatch(r"[A-ZÄÖÜ].*[.!?]", text) and 3 <= len(text.split()) <= 24:
                pairs[text] = english
    return map("\t".join, pairs.items())


def news_pairs(data, language):
    pairs = zip([language, *news(data, language)], ["en", *news(data, "eng")], strict=True)
    return map("\t".join, pairs)


def fortunes(data, language):
    for index in find(data, f"fortunes/{language}/*.u8"):
        for fortune in index.with_suffix("").read_text(encoding="utf-8").split("\n%\n"):
            yield " ".join(re.split(r"\n\s+--", fortune)[0].split())


def main():
    corpora = {
        f.__name__.replace("_", "-"): f for f in (german, german_pairs, news_pairs, fortunes)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("corpus", choices=corpora)
    parser.add_argument("language", nargs="?", help="as the files spell it, such as rus or es")
    args = parser.parse_args()
    print(*corpora[args.corpus](args.data, args.language), sep="\n")


if __name__ == "__main__":
    main()
