"""The torch examples do what they say. The others are run beside the tests of their topic."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

import slicenn.hf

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
    out = run("new_tokens", "--save", "saved")
    before, after, loaded = map(int, re.findall(r"right: (\d+) of 36", out))
    assert (before, after >= 33, loaded) == (0, True, after)
    assert "'The word mouse<plural> mice" in out.partition("Loaded from")[2]
    assert "Trained 2,304 of" in out
    assert "bit-identical" in out
    assert (tmp_path / "saved" / "regions.safetensors").stat().st_size < 16_000


def test_demo_takes_a_users_model_and_data(run, tiny_model, tmp_path):
    data = tmp_path / "pairs.csv"
    data.write_text(
        "\ufeffuse,token,word,answer\r\ntrain,<de>,cheese,Käse\r\ntest,<de>, bread ,Brot\r\n",
        encoding="utf-8",
    )
    assert "Trained 16 of" in run("new_tokens", "--model", tiny_model, "--data", data, "--steps", 1)


HEADER = "token,word,answer,use\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs both train and test rows"),
        ("a,b\n1,2\n", "needs the header token,word,answer,use first, not 'a,b'"),
        (f"{HEADER}<a>,b,c,train\n", "needs both train and test rows"),
        (f"{HEADER}\n<a>,b,c,Tran\n", "line 3 needs train or test as its use, not 'Tran'"),
        (f"{HEADER}<a>,b,,train\n", "line 2 needs its answer: it has ['<a>', 'b', '', 'train']"),
    ],
)
def test_demo_refuses_bad_data_and_shows_it(run, tmp_path, capsys, text, message):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(SystemExit):
        run("new_tokens", "--data", "bad.csv")
    assert message in capsys.readouterr().err.partition("bad.csv: ")[2]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_demo_keeps_line_breaks_in_a_quoted_cell(tmp_path, end):
    read = runpy.run_path(str(EXAMPLES / "new_tokens.py"))["read_pairs"]
    text = f'{HEADER}<a>,b,"one\n\ntwo",train\n<a>,e,f\u2028g,test\n'
    (tmp_path / "pairs.csv").write_text(text, encoding="utf-8", newline=end)
    (train,), (test,) = read(tmp_path / "pairs.csv")
    assert (train["answer"], test["answer"]) == ("one\n\ntwo", "f\u2028g")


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


def test_class_incremental(run):
    tasks = re.findall(r"accuracy (\S+); moved (.*)", run("class_incremental"))
    assert [moved for _, moved in tasks] == [f"weight:task{i}, bias:task{i}" for i in range(3)]
    assert all(float(accuracy) > 0.9 for accuracy, _ in tasks)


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
