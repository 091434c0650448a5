"""Train SmolLM2-135M-Instruct a little, export it, and compare what real clients make of it.

`make serving` runs this. It needs llama.cpp's `llama-server` on the PATH, and is no part of CI.

Two models are trained: one with new tokens, a new chat template and a new end token, and one with
only a share of its layers, since llama.cpp takes no adapter that has token rows. Each client gets
the same chat, and must give the trained model's greedy answer with the same log-probabilities.
"""

import argparse
import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import torch
from tabulate import tabulate
from transformers import AddedToken, AutoModelForCausalLM, AutoTokenizer

import slicenn.torch as snn
from slicenn import hf

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}<ask>{{ m.content }}<answer>"
    "{% else %}{{ m.content }}<done>{% endif %}{% endfor %}"
)
ANSWERS = {"Name a city.": "Zürich, by the lake.", "Name a bird.": "The heron, I think."}
CHAT = [{"role": "user", "content": "Name a river."}]  # which nothing was trained on
MOST_TOKENS = 24
TOLERANCE = 0.02  # in log-probability
CONTROL = "llama.cpp, no adapter"  # which must differ, or the comparison shows nothing


def trained(with_tokens):
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    if with_tokens:
        markers = [AddedToken(text, special=True) for text in ("<ask>", "<answer>", "<done>")]
        hf.add_tokens(model, tokenizer, markers, init={"<done>": "<|im_end|>"})
        tokenizer.chat_template, tokenizer.eos_token = TEMPLATE, "<done>"
    snn.choose(model, share=0.01)
    snn.train_only(model, "chosen", *["new"] * with_tokens)
    optimizer = torch.optim.AdamW(snn.param_groups(model, {"chosen": {"lr": 2e-3}}), lr=5e-3)
    for question, answer in [*ANSWERS.items()] * 6:
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        ids = tokenizer.apply_chat_template(chat, return_dict=True, return_tensors="pt").input_ids
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval(), tokenizer


# Each client is a program of its own, in which slicenn cannot be imported. It is given a folder
# and the chat, and prints the ids of its answer with their log-probabilities.
PRELUDE = """
import json, sys
sys.modules["slicenn"] = None
folder, chat, most = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
"""
GENERATE = """
ids = tokenizer.apply_chat_template(
    chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
)
out = model.generate(
    **ids, max_new_tokens=most, do_sample=False, output_logits=True, return_dict_in_generate=True,
    **ends,
)
answer = [[int(x.argmax()), float(x.log_softmax(-1).max())] for x in out.logits]
"""
TRANSFORMERS = """
from transformers import pipeline
served = pipeline("text-generation", folder, dtype="float32", device="cpu")
model, tokenizer, ends = served.model, served.tokenizer, {}
"""
PEFT = """
import peft, transformers
model = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype="float32")
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
ends = {"eos_token_id": tokenizer.eos_token_id}  # an adapter has no generation config
"""
MLX_LM = """
import mlx_lm
model, tokenizer = mlx_lm.load(folder)
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
steps = mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens=most)
answer = [[step.token, step.logprobs[step.token].item()] for step in steps]
"""


def in_own_process(code, folder):
    program = f"{PRELUDE}{code}\nprint(json.dumps(answer))"
    output = run(sys.executable, "-c", program, folder, json.dumps(CHAT), MOST_TOKENS)
    return json.loads(output.splitlines()[-1])


def in_this_process(model, tokenizer):
    ends = {"eos_token_id": tokenizer.eos_token_id}
    names = {"model": model, "tokenizer": tokenizer, "chat": CHAT, "most": MOST_TOKENS}
    exec(GENERATE, names := names | {"ends": ends})
    return names["answer"]


def in_llama_cpp(*arguments):
    """The answer of `llama-server`, which applies the template and the end token by itself."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "--host", "127.0.0.1", "--port", port, "--jinja", "--threads", 1]
    command += ["--ctx-size", 256, "--cache-type-k", "f32", "--cache-type-v", "f32", *arguments]
    body = {"messages": CHAT, "temperature": 0, "max_tokens": MOST_TOKENS, "logprobs": True}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body).encode()
    )
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **quiet) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):  # it is still loading
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                time.sleep(0.5)
            with urllib.request.urlopen(request) as response:
                steps = json.load(response)["choices"][0]["logprobs"]["content"]
        finally:
            server.terminate()
    return [[step["id"], step["logprob"]] for step in steps]


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr[-3_000:])
    return result.stdout


def clients(with_tokens, folder, converters):
    """Yield each client's name and answer, for the model that is saved in `folder / "saved"`."""
    merged, adapter, gguf = folder / "merged", folder / "adapter", folder / "model.gguf"
    export = [sys.executable, "-m", "slicenn", "export", folder / "saved"]
    print(run(*export, adapter, "--peft"))
    yield "PEFT, adapter", in_own_process(PEFT + GENERATE, adapter)
    convert = [sys.executable, converters / "convert_hf_to_gguf.py", "--outtype", "f32"]
    if with_tokens:
        print(run(*export, merged, "--dtype", "float32"))  # as it trained; the base is bfloat16
        yield "pipeline, merged", in_own_process(TRANSFORMERS + GENERATE, merged)
        yield "mlx-lm, merged", in_own_process(MLX_LM, merged)
        run(*convert, "--outfile", gguf, merged)
        yield "llama.cpp, merged", in_llama_cpp("--model", gguf)
        return
    yield "pipeline, adapter", in_own_process(TRANSFORMERS + GENERATE, adapter)
    base, lora = folder / "base", folder / "lora.gguf"
    hf.export_merged(
        AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME), base
    )
    run(*convert, "--outfile", gguf, base)
    convert[1] = converters / "convert_lora_to_gguf.py"
    run(*convert, "--outfile", lora, "--base", base, adapter)
    yield "llama.cpp, adapter", in_llama_cpp("--model", gguf, "--lora", lora)
    yield CONTROL, in_llama_cpp("--model", gguf)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("converters", type=Path, help="the folder of llama.cpp's convert_*.py")
    converters, rows = parser.parse_args().converters, []
    for with_tokens in (True, False):
        model, tokenizer = trained(with_tokens)
        ids, expected = zip(*in_this_process(model, tokenizer), strict=True)
        print(f"The trained model answers {tokenizer.decode(ids)!r}, at {sum(expected):.2f} in all")
        with tempfile.TemporaryDirectory() as folder:
            hf.save(model, tokenizer, Path(folder, "saved"))
            for client, answer in clients(with_tokens, Path(folder), converters):
                same = tuple(number for number, _ in answer) == ids
                worst = max(abs(found - e) for (_, found), e in zip(answer, expected, strict=False))
                rows.append((client, with_tokens, same, worst))
                print(*rows[-1], flush=True)
    print(
        tabulate(
            rows, ("Client", "New tokens", "Same answer", "Largest difference"), floatfmt=".1e"
        )
    )
    sys.exit(
        any((same and worst < TOLERANCE) == (name == CONTROL) for name, _, same, worst in rows)
    )


if __name__ == "__main__":
    main()
