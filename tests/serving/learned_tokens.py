"""Extend SmolLM2's vocabulary, convert it with llama.cpp's stock converter, and tokenize there.

`make serving` runs this. It needs llama.cpp's `llama-tokenize` on the PATH, and Debian's fortunes
and fortunes-bg. It is no part of CI.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from slicenn import hf
from tests.serving.real_clients import NAME, run

FORTUNES = Path("/usr/share/games/fortunes")


def check(text, for_gguf, converters, folder):
    """With `for_gguf`, llama.cpp must give the same ids. Without it, the converter must refuse."""
    model = AutoModelForCausalLM.from_pretrained(NAME)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    new = hf.extend_vocabulary(model, tokenizer, text, 1000, for_gguf=for_gguf)
    hf.export_merged(model, tokenizer, folder)
    gguf, prompt = folder / "model.gguf", folder / "prompt.txt"
    convert = [sys.executable, converters / "convert_hf_to_gguf.py", folder, "--outfile", gguf]
    if not for_gguf:
        refusal = subprocess.run([*convert, "--vocab-only"], capture_output=True, text=True)
        assert "pre-tokenizer was not recognized" in refusal.stderr
        return "refused"
    run(*convert)
    # Even for the stock model, the two libraries split several spaces before a digit differently.
    sample = " ".join(text[:20_000].split())
    prompt.write_text(sample, encoding="utf-8")
    ids = json.loads(run("llama-tokenize", "-m", gguf, "-f", prompt, "--ids", "--no-escape"))
    assert ids == tokenizer.encode(sample, verbose=False)
    return f"the same {len(ids):,} ids, of which {sum(i >= new[0] for i in ids):,} are new"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("converters", type=Path, help="the folder of llama.cpp's convert_*.py")
    converters = parser.parse_args().converters
    for pattern, for_gguf in (("people.dat", True), ("bg/*.dat", True), ("bg/*.dat", False)):
        files = (index.with_suffix("") for index in sorted(FORTUNES.glob(pattern)))
        text = "".join(file.read_text(encoding="utf-8") for file in files)
        with tempfile.TemporaryDirectory() as folder:
            print(f"{pattern}, {for_gguf=}: {check(text, for_gguf, converters, Path(folder))}")


if __name__ == "__main__":
    main()
