"""Run an example on the whole sentences of the Ding German-English dictionary.

Debian has it as `trans-de-en`. Other options go to the example.
"""

import argparse
import re
import tempfile
from pathlib import Path

from examples import columns_or_lora

# Brackets and slashes mark the dictionary's notes and alternatives.
SENTENCE = re.compile(r"[A-ZÄÖÜ][^][{}()<>/]* [^][{}()<>/]*[.!?]")


def sentences(dictionary):
    """Each pair of whole sentences. A line reads `de | de :: en | en`, with synonyms after `;`."""
    with open(dictionary, encoding="utf-8") as lines:
        for line in lines:
            german, _, english = line.partition(" :: ")
            for both in zip(german.split(" | "), english.split(" | "), strict=False):
                pair = [side.partition(";")[0].strip() for side in both]
                if all(map(SENTENCE.fullmatch, pair)):
                    yield pair


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", choices=["columns_or_lora"])
    parser.add_argument("--dictionary", type=Path, default="/usr/share/trans/de-en")
    args, others = parser.parse_known_args(arguments)
    if not args.dictionary.is_file():
        parser.error(f"{args.dictionary} is missing. Install trans-de-en, or pass --dictionary")
    pairs = list(sentences(args.dictionary))
    print(f"{len(pairs):,} pairs of sentences")
    with tempfile.TemporaryDirectory() as folder:

        def written(name, lines):
            Path(folder, name).write_text("\n".join(lines), encoding="utf-8")
            return str(Path(folder, name))

        lines = (f"In German: {english}\t{german}" for german, english in pairs)
        columns_or_lora.main([written("pairs", lines), *others])


if __name__ == "__main__":
    main()
