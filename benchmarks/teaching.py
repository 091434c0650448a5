"""What `slicenn extend` did for a decoder, on text from other sources than the one that trained.

    python -m benchmarks.corpora DATA german > german.txt
    time slicenn extend HuggingFaceTB/SmolLM2-135M-Instruct german.txt --tokens 1000 --out german
    python -m benchmarks.teaching DATA HuggingFaceTB/SmolLM2-135M-Instruct german

Each folder is exported, and measured as a stock model. Speeds are in CPU seconds.
"""

import argparse
import copy
import tempfile
import time

import torch
from tabulate import tabulate

from benchmarks.corpora import news, tatoeba
from slicenn import hf
from slicenn._cli.opening import open_model
from slicenn._core.tokenizer.texts import encode_each
from slicenn.hf._evaluation.scores import bits_per_byte, padded, total_loss

# Settings are chosen on the last articles of the news, and figures come from the others.
REPORTED, TUNING = slice(0, 1490, 10), slice(1500, None, 7)
SUBJECTS = (
    "the moon", "a volcano", "inflation", "the Roman Empire", "a hash table", "sourdough bread",
    "jazz", "malaria", "a mortgage", "the city of Berlin",
)  # fmt: skip
QUESTIONS = (
    "Explain {} to a child.",
    "Write a short poem about {}.",
    "List three facts about {}.",
    "Write the start of a news report on {}.",
    "Write a Python function that prints a quiz about {}.",
)
ANSWER_TOKENS = 40


def write(model, tokenizer, prompts, **options):
    rows = tokenizer(prompts, add_special_tokens=False).input_ids
    ids, mask = padded(rows, model.device, "left")
    written = model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=ANSWER_TOKENS,
        pad_token_id=tokenizer.eos_token_id,
        **options,
    )
    return written[:, ids.shape[1] :].tolist()


def english_answers(model, tokenizer):
    prompts = [question.format(subject) for question in QUESTIONS for subject in SUBJECTS]
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    return tokenizer.batch_decode(write(model, tokenizer, prompts, do_sample=False))


def understanding(model, tokenizer, texts, english):
    """What reading a sentence saves on its English, in bits for each pair."""
    answers = encode_each(tokenizer, (f" {sentence}" for sentence in english))

    def loss(sentences):
        prompts = encode_each(tokenizer, (f"Original: {text}\nEnglish:" for text in sentences))
        return total_loss(model, list(zip(prompts, answers, strict=True)))

    return (loss(texts[1:] + texts[:1]) - loss(texts)) / len(texts) / 0.6931


@torch.no_grad()
def speeds(model, tokenizer, lines):
    """Reading 20 lines as prompts of five, and sampling on from the start of 32 lines at once."""
    prompts = [" ".join(lines[start : start + 5]) for start in range(0, 20, 5)]
    start = time.process_time()
    for ids in encode_each(tokenizer, prompts):
        model(torch.tensor([ids]), logits_to_keep=1)
    reading = len("".join(prompts).encode()) / (time.process_time() - start)
    torch.manual_seed(0)
    prompts, start = [" ".join(line.split()[:8]) for line in lines[:32]], time.process_time()
    options = {"do_sample": True, "temperature": 0.7, "min_new_tokens": ANSWER_TOKENS}
    written = "".join(tokenizer.batch_decode(write(model, tokenizer, prompts, **options))).encode()
    return {
        "Reading, bytes/s": reading,
        "Writing, bytes/s": len(written) / (time.process_time() - start),
        "Bytes per written token": len(written) / len(prompts) / ANSWER_TOKENS,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="see benchmarks/corpora.py")
    parser.add_argument("base")
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--language", default="deu")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--tuning", action="store_true", help="measure on the other articles")
    args = parser.parse_args()
    part = TUNING if args.tuning else REPORTED
    lines, english = (news(args.data, language)[part] for language in (args.language, "eng"))
    pairs = [side[::10] for side in tatoeba(args.data, args.language)]
    columns, models, stock_answers = {}, {}, None
    for name in (args.base, *args.folders):
        with tempfile.TemporaryDirectory() as folder:
            model, tokenizer = open_model(name, args.dtype)
            if name != args.base:
                hf.export_merged(model, tokenizer, folder)
                model, tokenizer = open_model(folder, args.dtype)
            answers = english_answers(model, tokenizer)
            stock_answers = stock_answers or answers
            columns[name] = {
                "Tokens": sum(map(len, encode_each(tokenizer, lines))),
                "Bits per byte": bits_per_byte(model, tokenizer, lines),
                "English, bits per byte": bits_per_byte(model, tokenizer, english),
                "English answers unchanged": sum(map(str.__eq__, answers, stock_answers)),
                "Understanding, bits": understanding(model, tokenizer, *pairs),
            }
            models[name] = copy.deepcopy(model), tokenizer  # the folder's files are mapped
    for name in [*models] * 2:  # in turns, and the better of two counts
        for key, value in speeds(*models[name], lines).items():
            columns[name][key] = max(value, columns[name].get(key, 0))
    stock = columns[args.base]
    rows = [
        [key, *(f"{c[key]:.5g} ({c[key] / stock[key] - 1:+.2%})" for c in columns.values())]
        for key in stock
    ]
    print(tabulate(rows, ["", *columns], "github"))


if __name__ == "__main__":
    main()
