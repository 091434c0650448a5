"""What `slicenn extend --translations` did for a sentence encoder, on Tatoeba's sentences.

    python -m benchmarks.corpora DATA german-pairs > pairs.tsv
    time slicenn extend sentence-transformers/all-MiniLM-L6-v2 pairs.tsv --column de \\
        --translations en --tokens 6000 --out german
    python -m benchmarks.translations DATA sentence-transformers/all-MiniLM-L6-v2 german deu

Each sentence looks for its English in an index that the stock model built. The folder is exported,
and sentence-transformers opens it.
"""

import argparse
import tempfile

import torch
from sentence_transformers import SentenceTransformer
from tabulate import tabulate

from benchmarks.corpora import tatoeba
from slicenn import hf


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="see benchmarks/corpora.py")
    parser.add_argument("base")
    parser.add_argument("folder")
    parser.add_argument("language", help="such as deu or rus")
    args = parser.parse_args()
    texts, english = tatoeba(args.data, args.language)
    options, rows, index = {"convert_to_tensor": True, "normalize_embeddings": True}, [], None
    with tempfile.TemporaryDirectory() as exported:
        hf.export_merged(*hf.load(args.folder), exported)
        for label, name in (("stock", args.base), ("taught", exported)):
            encoder = SentenceTransformer(name, device="cpu")
            known = encoder.encode(english, **options)
            index = known if index is None else index
            nearest = (encoder.encode(texts, **options) @ index.T).argmax(1)
            finds = nearest == torch.arange(len(texts))
            same = (known - index).norm(dim=1) < 1e-4
            rows.append((label, finds.float().mean().item(), same.float().mean().item()))
    print(tabulate(rows, ("", "Finds its English", "English unchanged"), "github", floatfmt=".1%"))


if __name__ == "__main__":
    main()
