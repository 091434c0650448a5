"""What `save` and `load` say of a wrong base, a damaged folder and a full disk."""

import shutil

import peft
import pytest

from slicenn import SliceError, hf
from tests.hf.checkpoints import (
    PROBE,
    editing,
    files_in,
    full_disk,
    make_base,
    trained_from,
)
from tests.hf.models import WORDS, tiny, train
from tests.hf.trainers import lora_config


def export_peft(model, tokenizer, folder):
    hf.export_peft(model, folder, tokenizer)


@pytest.fixture
def saved(base, folder):
    model, tokenizer = trained_from(base)
    hf.save(peft.get_peft_model(model, lora_config()), tokenizer, folder)
    return folder


def test_a_missing_base_is_named(saved, base):
    (base / "model.safetensors").unlink()
    with pytest.raises(SliceError, match=r"cannot load the base .*Pass base="):
        hf.load(saved)
    shutil.rmtree(base)
    with pytest.raises(SliceError, match=r"no folder on this machine\. Pass base="):
        hf.load(saved)
    (saved / "slicenn.json").unlink()
    with pytest.raises(SliceError, match=r"does not name its base.*Pass base="):
        hf.load(saved)


@pytest.mark.parametrize(
    ("name", "seed", "message"), [("llama", 1, "on the base"), ("gpt2", 0, "is a gpt2 model")]
)
def test_a_wrong_base_is_refused(name, seed, message, saved, tmp_path):
    with pytest.raises(SliceError, match=message):
        hf.load(saved, base=make_base(tmp_path / "wrong", name, seed))


def test_another_base_is_taken_on_request(saved, tmp_path):
    other = make_base(tmp_path / "other", seed=1)
    loaded, _ = hf.load(saved, base=other, check_base=False)
    assert loaded.get_input_embeddings().weight[:WORDS].equal(tiny("llama", 1).lm_head.weight)


@pytest.mark.parametrize("harm", ["removed", "cut short"])
@pytest.mark.parametrize(
    "name",
    [
        "regions.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
        "adapter_config.json",
        "adapter_model.safetensors",
    ],
)
def test_a_damaged_folder_is_refused(name, harm, saved):
    if harm == "removed":
        (saved / name).unlink()
    else:
        (saved / name).write_bytes((saved / name).read_bytes()[:-40])
    with pytest.raises(SliceError, match=r"damaged|cut short"):
        hf.load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade slicenn"),
        ({"base": "name"}, r"got `str` - at `\$.base`"),
        ({"config": None}, r"got `null` - at `\$.config`"),
        ({"processor": "pipeline"}, "Invalid enum value 'pipeline'"),
        ({"files": ["../base/config.json"]}, "outside the folder"),
        ({"adapters": {"a": {"folder": "/", "active": True, "trainable": True}}}, "outside"),
        ({"adapters": {"/a": {"folder": "", "active": True, "trainable": True}}}, "outside"),
    ],
    ids=str,
)
def test_a_damaged_description_is_refused(change, message, saved):
    with editing(saved / "slicenn.json") as body:
        body |= change
    with pytest.raises(SliceError, match=message):
        hf.load(saved)


@pytest.mark.parametrize("name", ["pipeline", "Trainer", "os.system", "AutoTokenizer", "Own"])
def test_a_folder_can_name_only_a_model_class_of_transformers(name, saved):
    with editing(saved / "slicenn.json") as body:
        body["base"]["class_name"] = name
    with pytest.raises(SliceError, match="no model class of transformers"):
        hf.load(saved)


def test_what_is_no_saved_folder_is_told_apart(saved, base, tmp_path):
    for source, message in [
        (base, "holds a whole model"),
        (tmp_path, "no regions.safetensors"),
        (tmp_path / "absent", "no such folder"),
        (saved / "regions.safetensors", "it is a file"),
        (3, "str or a Path"),
    ]:
        with pytest.raises(SliceError, match=message):
            hf.load(source)


@pytest.mark.parametrize("room", [100, 16_000], ids=["at the weights", "at the tokenizer"])
@pytest.mark.parametrize(
    "verb", [hf.save, hf.export_merged, export_peft], ids=lambda verb: verb.__name__
)
def test_a_full_disk_leaves_what_was_there(verb, room, base, folder, tmp_path):
    model, tokenizer = trained_from(base, chosen=False)
    verb(model, tokenizer, folder)
    before = files_in(tmp_path)
    train(model, PROBE)
    tokenizer.chat_template = "long " * 4_000
    for target in (folder, tmp_path / "new" / "deeper"):
        with pytest.raises(SliceError, match="cannot write there"), full_disk(room):
            verb(model, tokenizer, target)
    assert files_in(tmp_path) == before


def test_a_failure_while_the_files_move_in_puts_the_old_ones_back(saved, base):
    model, tokenizer = trained_from(base)
    (saved / "tokenizer.json").unlink()
    (saved / "tokenizer.json").mkdir()
    before = files_in(saved)
    with pytest.raises(SliceError, match="cannot write there"):
        hf.save(model, tokenizer, saved)
    assert files_in(saved) == before


def test_a_save_that_would_do_harm_is_refused(base, folder, tmp_path):
    model, tokenizer = trained_from(base)
    before = files_in(tmp_path)
    with pytest.raises(SliceError, match="is the model's base"):
        hf.save(model, tokenizer, base)
    with pytest.raises(SliceError, match="expected a tokenizer or processor"):
        hf.save(model, "tokenizer", folder)
    with pytest.raises(SliceError, match="cannot write there"):
        hf.save(model, tokenizer, base / "config.json")
    merged = peft.get_peft_model(model, lora_config())
    next(m for m in merged.modules() if hasattr(m, "lora_A")).merged_adapters.append("default")
    with pytest.raises(SliceError, match="would count twice"):
        hf.save(merged, tokenizer, folder)
    assert files_in(tmp_path) == before


def test_training_that_slicenn_cannot_find_is_not_saved_as_nothing(tokenizer, folder):
    model = tiny("llama")
    model = peft.get_peft_model(model, lora_config(init_lora_weights=False)).merge_and_unload()
    with pytest.raises(SliceError, match="nothing to save"):
        hf.save(model, tokenizer, folder)


@pytest.mark.parametrize("verb", [hf.save, hf.export_merged, export_peft])
def test_the_user_s_own_files_stay(verb, base, folder):
    folder.mkdir()
    for name in ("vocab.txt", "model_best.safetensors", "model.safetensors.bak"):
        (folder / name).write_text("mine")
    before = files_in(folder)
    verb(*trained_from(base), folder)
    assert before.items() <= files_in(folder).items()


@pytest.mark.parametrize("verb", [hf.save, hf.export_merged])
def test_an_adapter_is_not_put_where_it_would_count_twice(verb, base, folder):
    model, tokenizer = trained_from(base)
    verb(model, tokenizer, folder)
    (folder / "slicenn.json").unlink(missing_ok=True)  # a folder from 0.2 has none
    with pytest.raises(SliceError, match="Name another folder"):
        hf.export_peft(model, folder)
