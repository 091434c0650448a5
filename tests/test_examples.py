"""The torch examples do what they say. The others are run beside the tests of their topic."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

import slicenn.hf
from tests.distributed.conftest import LOOPBACK

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(name, *args):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    folder, tokenizer = (
        tmp_path_factory.mktemp("model"),
        AutoTokenizer.from_pretrained("distilbert/distilgpt2"),
    )
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    }
    torch.manual_seed(0)
    LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes)
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_demo_teaches_the_real_model(run, tmp_path):
    out = run("new_tokens", "--save", "tokens.safetensors")
    before, after = map(int, re.findall(r"right: (\d+) of 36", out))
    assert (before, after >= 33) == (0, True)
    assert "'The word mouse<plural> mice" in out
    assert "Trained 2,304 of" in out
    assert "bit-identical" in out
    assert (tmp_path / "tokens.safetensors").stat().st_size < 16_000


def test_demo_takes_a_users_model_and_data(run, tiny_model, tmp_path):
    data = tmp_path / "pairs.csv"
    data.write_text(
        "\ufeffuse,token,word,answer\r\ntrain,<de>,cheese,Käse\r\ntest,<de>, bread ,Brot\r\n",
        encoding="utf-8",
    )
    assert "Trained 16 of" in run("new_tokens", "--model", tiny_model, "--data", data, "--steps", 1)


@pytest.mark.parametrize("text", ["", "a,b\n1,2\n", "token,word,answer,use\n<a>,b,c,train\n"])
def test_demo_refuses_bad_data(run, tmp_path, capsys, text):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(SystemExit):
        run("new_tokens", "--data", "bad.csv")
    assert re.search(r"bad.csv: .*needs", capsys.readouterr().err)


@pytest.mark.parametrize(
    "text",
    [
        "token;word;answer;use\n<a>;b;c, d;train\n<a>;e;f;test\n",
        "token\tword\tanswer\tuse\n<a>\tb\tc, d\ttrain\n<a>\te\tf\ttest",
        '\nToken , WORD, Answer,Use\n\n<a>,b,"c, d",Train\n,,,\n<a>,e,f,test\n\n',
    ],
)
def test_demo_reads_a_table_as_people_save_it(tmp_path, text):
    read = runpy.run_path(str(EXAMPLES / "new_tokens.py"))["read_pairs"]
    (tmp_path / "pairs.csv").write_text(text)
    (train,), (test,) = read(tmp_path / "pairs.csv")
    assert [list(train.values()), list(test.values())] == [["<a>", "b", "c, d"], ["<a>", "e", "f"]]
    (tmp_path / "pairs.csv").write_text(f"My pairs\n{text}")
    with pytest.raises(ValueError, match="not 'My pairs'"):
        read(tmp_path / "pairs.csv")


def test_demos_check_sees_one_changed_bit(tiny_model):
    check = runpy.run_path(str(EXAMPLES / "new_tokens.py"))["changed_outside"]
    model, stock = (AutoModelForCausalLM.from_pretrained(tiny_model) for _ in range(2))
    ids = slicenn.hf.add_tokens(model, AutoTokenizer.from_pretrained(tiny_model), ["<a>"])
    assert check(model, stock, ids) == []
    model.lm_head.weight.data[5, 0] = stock.lm_head.weight[5, 0].nextafter(torch.tensor(9.0))
    assert check(model, stock, ids) == ["model.embed_tokens.weight", "lm_head.weight"]


def test_two_learning_rates(run):
    assert run("two_learning_rates") == "weight:left moved by 0.010\nweight:right moved by 0.001\n"


def test_middle_of_a_vector(run):
    assert run("middle_of_a_vector") == "[1.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 1.0, 1.0]\n"


def test_class_incremental(run):
    tasks = re.findall(r"accuracy (\S+); moved (.*)", run("class_incremental"))
    assert [moved for _, moved in tasks] == [f"weight:task{i}, bias:task{i}" for i in range(3)]
    assert all(float(accuracy) > 0.9 for accuracy, _ in tasks)


def test_one_attention_head(run):
    text, moved = run("one_attention_head").split("Moved:")
    assert "purple snails" in text
    assert [address.rpartition("attn.c_")[2] for address in moved.split()] == [
        "attn.weight:head",
        "attn.bias:head",
        "proj.weight:head",
    ]


def test_muon_qkv(run):
    out = run("muon_qkv")
    first, *_, last = map(float, re.findall(r"loss (\S+)", out))
    assert "[(32, 32), (32, 32), (32, 32)]" in out
    assert last < first / 5


@pytest.mark.filterwarnings("ignore:.*LeafSpec")  # Lightning's own use of torch
def test_lightning_resume(run):
    assert run("lightning_resume").splitlines() == [
        "Frozen: layer.weight:settled layer.bias:settled",
        "Equal to an unbroken run: True",
    ]


def test_columns_or_lora(run, tiny_model, tmp_path):
    (tmp_path / "pairs.txt").write_text("".join(f"{n} fish\tFische\n" for n in range(40)))
    out = run("columns_or_lora", "pairs.txt", "--model", tiny_model, "--steps", 4, "--multiples", 3)
    start = float(re.search(r"start: (\S+)", out)[1])
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in out.splitlines()[-4:]]
    assert [row[0].split()[0] for row in rows] == ["LoRA", "inputs", "inputs", "elements"]
    assert len({row[1] for row in rows}) == 1  # as many parameters
    assert all(float(row[2].split()[0]) < start for row in rows)


def test_four_bit(run, tiny_model, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    config = LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    out = run("four_bit", "--model", tmp_path / "model", "--steps", 8)
    before, trained, fresh, *others = map(float, re.findall(r"loss (\S+)", out))
    assert fresh == trained
    assert [abs(loss - trained) < (before - trained) / 3 for loss in others] == [True, True]


def test_trainer_under_torchrun(tiny_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    script = [
        EXAMPLES / "torchrun_tokens.py",
        "--model",
        tiny_model,
        "--steps",
        "3",
        "--output",
        tmp_path,
    ]
    result = subprocess.run(
        [sys.executable, *torchrun.split(), *script],
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tiny_model),
        AutoTokenizer.from_pretrained(tiny_model),
    )
    start = model.lm_head.weight.mean(0)
    (token,) = slicenn.hf.load_tokens(model, tokenizer, tmp_path / "tokens.safetensors")
    row = model.lm_head.weight[token]
    assert (
        re.findall(r"of 2: the row's norm is ([\d.]+)", result.stdout) == [f"{row.norm():.6f}"] * 2
    )
    assert (row - start).abs().max() > 0.05
