"""Compare llama.cpp's ids with transformers', for four kinds of tokenizer and four changes to each.

`make serving` runs this. It needs llama.cpp's `llama-tokenize` on the PATH, and Debian's fortunes
and fortunes-de. It is no part of CI. The vocabularies are real, and the weights tiny and random.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import transformers as tf
from click.testing import CliRunner
from huggingface_hub import snapshot_download
from tabulate import tabulate

from slicenn import hf
from slicenn._cli import main as slicenn
from slicenn._core.tokenizer.llama_cpp import SAMPLE
from tests.serving.real_clients import NAME, run

LINES = 200  # of each language, to compare
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 1, "num_key_value_heads": 1}
KINDS = {
    "SentencePiece BPE": (None, tf.MistralForCausalLM),  # Mistral 7B's, from a file
    "Byte-level BPE": (NAME, tf.LlamaForCausalLM),
    "WordPiece": ("sentence-transformers/all-MiniLM-L6-v2", tf.BertModel),
    "Unigram": ("FacebookAI/xlm-roberta-base", tf.XLMRobertaModel),
}
FILES = ["config.json", "tokenizer*", "vocab*", "merges.txt", "special_tokens*", "sentencepiece*"]
ADDED = ["<tool>", tf.AddedToken("<done>", special=True)]


def extend(model, tokenizer, texts, for_gguf=False):
    """The texts get the converter's own sample, so that the new tokens would change its hash."""
    hf.extend_vocabulary(model, tokenizer, [*texts, *[SAMPLE] * 200], 1000, for_gguf=for_gguf)


CHANGES = {
    "Unchanged": lambda model, tokenizer, texts: None,
    "Added tokens": lambda model, tokenizer, texts: hf.add_tokens(model, tokenizer, ADDED),
    "Extended": extend,
    "Trimmed": lambda model, tokenizer, texts: hf.trim_vocabulary(
        model, tokenizer, texts, size=20_000
    ),
}


def read_lines(*files):
    """Even for a stock SmolLM2, llama.cpp splits several spaces before a digit otherwise."""
    lines = (line for file in files for line in file.read_text(encoding="utf-8").splitlines())
    return [" ".join(line.split()) for line in lines if len(line.split()) > 3]


def write_base(kind, mistral_file, folder):
    source, cls = KINDS[kind]
    folder.mkdir()
    if source is None:
        shutil.copyfile(mistral_file, folder / "tokenizer.model")
        config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    else:
        download = Path(snapshot_download(source, allow_patterns=FILES))
        for file in (file for pattern in FILES for file in download.glob(pattern)):
            shutil.copyfile(file, folder / file.name)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    ids = {
        f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")
    }
    cls(cls.config_class(**SMALL, **ids, vocab_size=len(tokenizer))).save_pretrained(folder)


def compare(file, tokenizer, lines):
    """The count of ids, which must be equal. They include those that start and end a text."""
    text, prompt = "\n".join(lines), file.with_suffix(".txt")
    prompt.write_text(text, encoding="utf-8")
    actual = json.loads(run("llama-tokenize", "-m", file, "-f", prompt, "--ids", "--no-escape"))
    expected = tokenizer.encode(text, verbose=False)
    return f"{len(actual):,} equal" if actual == expected else "DIFFERENT"


def cell(kind, change, base, converters, texts, lines):
    model, tokenizer = KINDS[kind][1].from_pretrained(base), tf.AutoTokenizer.from_pretrained(base)
    CHANGES[change](model, tokenizer, texts)
    folder, file = base.with_name(change), base.with_name(f"{change}.gguf")
    (hf.save if change == "Extended" else hf.export_merged)(model, tokenizer, folder)
    command = list(map(str, ["gguf", folder, file, "--llama-cpp", converters]))
    result = CliRunner().invoke(slicenn, command)
    print(f"{kind}, {change}: {result.output}", flush=True)
    if "around an added token" in result.output and not file.exists():
        CliRunner().invoke(slicenn, [*command, "--no-check"])
        return f"refused; without them, {compare(file, tokenizer, lines)}"
    if change == "Added tokens":
        lines = [s.replace(" ", " <tool> ", 1).replace(",", "<tool>") + "<done>" for s in lines]
    return "FAILED" if result.exit_code else compare(file, tokenizer, lines)


def with_the_converter_alone(kind, base, converters, texts, lines):
    """By default, an extended decoder's export needs no `slicenn gguf`."""
    model, tokenizer = KINDS[kind][1].from_pretrained(base), tf.AutoTokenizer.from_pretrained(base)
    extend(model, tokenizer, texts, for_gguf=True)
    folder, file = base.with_name("export"), base.with_name("export.gguf")
    hf.export_merged(model, tokenizer, folder)
    run(sys.executable, converters / "convert_hf_to_gguf.py", folder, "--outfile", file)
    return compare(file, tokenizer, lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("converters", type=Path, help="the folder of llama.cpp's convert_*.py")
    parser.add_argument("mistral", type=Path, help="mistral-common's tokenizer.model.v1")
    parser.add_argument("--fortunes", type=Path, default=Path("/usr/share/games/fortunes"))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    args, rows = parser.parse_args(), []
    texts = read_lines(args.fortunes / "de" / "zitate")
    lines = read_lines(args.fortunes / "de" / "witze")[:LINES]
    lines += read_lines(args.fortunes / "people")[:LINES]
    for kind in args.kinds:
        with tempfile.TemporaryDirectory() as folder:
            write_base(kind, args.mistral, base := Path(folder, "base"))
            where = base, args.converters, texts, lines
            rows.append({"Tokenizer": kind} | {name: cell(kind, name, *where) for name in CHANGES})
            if "BPE" in kind:
                rows[-1]["Extended, converter alone"] = with_the_converter_alone(kind, *where)
    print(table := tabulate(rows, "keys", tablefmt="github"))
    sys.exit("DIFFERENT" in table or "FAILED" in table)


if __name__ == "__main__":
    main()
