"""slicenn deletes only what it wrote, and a write that is killed loses nothing."""

import os
import signal

import peft
import pytest
import torch
from click.testing import CliRunner

import slicenn.torch as snn
from slicenn import SliceError, hf
from slicenn._cli import main
from tests.hf.checkpoints import PROBE, files_in, from_base, make_base, trained_from
from tests.hf.models import outputs, train
from tests.hf.trainers import lora_config


def test_a_second_save_leaves_the_user_s_files(base, folder):
    model, tokenizer = trained_from(base)
    hf.save(model, tokenizer, folder)
    ours = files_in(folder)
    (folder / "vocab.txt").write_text("mine")
    peft.get_peft_model(from_base(base)[0], lora_config()).save_pretrained(folder)
    theirs = {name: data for name, data in files_in(folder).items() if name not in ours}
    hf.save(model, tokenizer, folder)
    assert len(theirs) == 3 and theirs.items() <= files_in(folder).items()
    assert torch.equal(outputs(hf.load(folder)[0], PROBE), outputs(model.eval(), PROBE))
    with pytest.raises(SliceError, match=r"'adapter_config\.json'.*slicenn did not write"):
        hf.save(peft.get_peft_model(model, lora_config(r=3)), tokenizer, folder)
    assert theirs.items() <= files_in(folder).items()


def test_another_model_is_not_written_over(base, tmp_path):
    model, tokenizer = trained_from(base)
    other = make_base(tmp_path / "other", seed=1)
    hf.export_merged(model, tokenizer, tmp_path / "exported")
    before = files_in(tmp_path)
    for folder in (other, tmp_path / "exported"):
        with pytest.raises(SliceError, match="holds a whole model"):
            hf.save(model, tokenizer, folder)
    for folder in (base, other):
        with pytest.raises(SliceError, match="no file of regions that slicenn wrote"):
            snn.save_regions(model, folder / "model.safetensors")
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("command", [["extend", "--tokens", "1"], ["trim"]], ids=lambda c: c[0])
def test_a_command_does_not_replace_its_input(command, base, tmp_path):
    other = make_base(tmp_path / "other")
    (other / "vocab.txt").write_text("w4 w5\n")
    before = files_in(other)
    arguments = [*command, str(make_base(base)), str(other / "vocab.txt"), "--out", str(other)]
    result = CliRunner().invoke(main, [*arguments, "--force"])
    assert "it is an input" in result.output and files_in(other) == before


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("when", ["while writing", "while moving in"])
def test_a_save_that_is_killed_leaves_one_whole_model(when, base, folder):
    model, tokenizer = trained_from(base)
    hf.save(model, tokenizer, folder)
    (folder / "notes.txt").write_text("mine")
    names, old = files_in(folder).keys(), outputs(model.eval(), PROBE)
    train(model, PROBE)
    if (child := os.fork()) == 0:
        replace = os.replace

        def replace_and_die(source, target):
            replace(source, target)
            if when == "while writing" or os.path.dirname(target) == str(folder):
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            torch.set_num_threads(1)
            os.replace = replace_and_die
            hf.save(model, tokenizer, folder)
        finally:
            os._exit(0)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1]) and files_in(folder).keys() > names
    expected = old if when == "while writing" else outputs(model.eval(), PROBE)
    assert torch.equal(outputs(hf.load(folder)[0], PROBE), expected)
    assert files_in(folder).keys() == names


def test_a_command_takes_a_folder_that_has_only_a_killed_write(base, folder, tmp_path):
    hf.save(*trained_from(base), tmp_path / "source")
    left = folder / f"_slicenn-{'0' * 32}" / "new"
    left.mkdir(parents=True)
    (left / "model.safetensors").write_text("half")
    result = CliRunner().invoke(main, ["export", str(tmp_path / "source"), str(folder)])
    assert result.exit_code == 0 and not left.parent.exists()
