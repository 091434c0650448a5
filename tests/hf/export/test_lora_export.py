"""Regions as a LoRA, against stock PEFT."""

import json
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, at, hf
from tests.hf.models import TOKENS, WORDS, outputs, tiny, tiny_tokenizer, train

CASES = [
    ("llama", "inputs", False),
    ("llama", "inputs", True),
    ("llama-untied", "outputs", True),
    ("gpt2", "inputs", True),
    ("gpt2", "outputs", False),
    ("phi", "outputs", False),
    ("gpt2", "blocks", False),
    ("llama", "blocks", False),
]
SERVER = """
import sys, pathlib, torch, peft, transformers
sys.modules["slicenn"] = None
for folder in pathlib.Path(sys.argv[1]).iterdir():
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    ids = torch.load(folder / "ids")
    model.resize_token_embeddings(max(int(ids.max()) + 1, model.config.vocab_size))
    model = peft.PeftModel.from_pretrained(model, folder / "adapter")
    logits = model(ids).logits[0], model.merge_and_unload()(ids).logits[0]
    torch.save([each.detach() for each in logits], folder / "logits")
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Each case's folder and trained logits. One process without slicenn loads all of them."""
    root, cases = tmp_path_factory.mktemp("served"), {}
    for number, (name, unit, with_tokens) in enumerate(CASES):
        folder, model, ids = root / str(number), tiny(name), [9, 4, 7, 30]
        model.save_pretrained(folder / "base")
        ids += hf.add_tokens(model, tiny_tokenizer(), TOKENS) if with_tokens else []
        if unit == "blocks":
            layers = "*.mlp.*_proj" if name == "llama" else "*.mlp.c_*"
            snn.split(model, layers, {"chosen": at[[9, 2], 3:8], "tall": at[3:9, :2]})
        else:
            snn.choose(model, share=0.2, unit=unit)
        snn.train_only(model, "*:[cnt]*")
        start = outputs(model, ids)
        train(model, ids, lr=0.05)
        snn.freeze(model, "*:chosen")
        hf.export_peft(model, folder / "adapter")
        torch.save(torch.tensor([ids]), folder / "ids")
        cases[name, unit, with_tokens] = folder, outputs(model, ids)
        assert (outputs(model, ids) - start).abs().max() > 0.01
    result = subprocess.run([sys.executable, "-c", SERVER, root], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return cases


@pytest.mark.parametrize("case", CASES, ids=str)
def test_stock_peft_gives_the_trained_logits(served, case):
    folder, expected = served[case]
    assert expected.shape[1] == WORDS + 3 * case[2]
    assert_close(torch.load(folder / "logits"), [expected] * 2)
    config = json.loads((folder / "adapter" / "adapter_config.json").read_text())
    assert config["lora_alpha"] == config["r"]
    assert not config.get("alpha_pattern")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("llama", {"unit": "elements"}, "unit='inputs'"), ("mixtral", {}, "no part of a linear")],
)
def test_what_no_lora_can_hold_is_refused_even_once_frozen(name, options, message, tmp_path):
    model = tiny(name)
    snn.choose(model, share=0.2, **options)
    snn.train_only(model, "chosen")
    train(model, [9, 4, 7, 30])
    snn.freeze(model, "chosen")
    with pytest.raises(SliceError, match=message):
        hf.export_peft(model, tmp_path / "adapter")
    assert not (tmp_path / "adapter").exists()
