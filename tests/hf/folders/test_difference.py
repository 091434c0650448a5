"""A saved folder is the model's difference from its checkpoint, whenever that arose."""

import contextlib
import json
import logging
import random
import shutil

import peft
import pytest
import torch
import transformers as tf

import slicenn.torch as snn
from slicenn import SliceError, hf
from tests.hf.checkpoints import (
    NF4,
    OLD_PROBE,
    PROBE,
    files_in,
    from_base,
    make_base,
    trained_from,
    whole_tensors,
)
from tests.hf.models import BART, TOKENS, WORDS, outputs, tiny, train
from tests.hf.trainers import lora_config

large = pytest.mark.filterwarnings("ignore:.*saved whole")


def assert_comes_back(model, folder, ids=OLD_PROBE, **options):
    assert torch.equal(outputs(hf.load(folder, **options)[0], ids), outputs(model.eval(), ids))


def merged_lora(model, **options):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options)
    model = peft.get_peft_model(model, config)
    train(model, OLD_PROBE, steps=1)
    return model.merge_and_unload()


class History:
    """Does random things to a model, first without slicenn and then with it."""

    BEFORE = ("fine_tune", "merge_lora", "resize", "other_revision", "cast")
    AFTER = (
        "add_tokens",
        "split_tokens",
        "choose",
        "train",
        "train",
        "merge",
        "reload",
        *BEFORE[:2],
    )

    def __init__(self, seed, folder):
        self.rng, self.folder, self.done = random.Random(seed), folder, []
        self.name = self.rng.choice(["llama", "llama-untied", "phi", "bart", "mixtral"])
        self.model, self.tokenizer = from_base(folder / "base", self.name)

    def run(self):
        for action in [*self.rng.sample(self.BEFORE, 2), *self.rng.choices(self.AFTER, k=4)]:
            self.done.append(action)
            getattr(self, action)()

    def probe(self):
        return [*OLD_PROBE, self.model.config.vocab_size - 1]

    def fine_tune(self):
        train(self.model.requires_grad_(), self.probe(), steps=1)

    def merge_lora(self):
        snn.merge(self.model)
        self.model = merged_lora(self.model)

    def resize(self):
        change = self.rng.choice([-3, 2, 14])
        self.tokenizer.add_tokens(["<x>", "<y>"] if change > 0 else [])
        self.model.resize_token_embeddings(WORDS + change, mean_resizing=False)

    def other_revision(self):
        """The checkpoint is replaced after the model was loaded from it."""
        shutil.move(self.folder / "base", self.folder / "first")
        make_base(self.folder / "base", self.name, seed=1)

    def cast(self):
        self.model.to(torch.bfloat16)

    def add_tokens(self):
        with contextlib.suppress(SliceError):  # the tokenizer may have ids beyond a cut table
            name = f"new{len(self.done)}"
            hf.add_tokens(self.model, self.tokenizer, [f"<{name}>"], name=name)

    def split_tokens(self):
        with contextlib.suppress(SliceError):  # they may be in a region already
            size = self.model.config.vocab_size
            hf.split_tokens(self.model, [size - 2, size - 1], name=f"rows{len(self.done)}")

    def choose(self):
        snn.choose(self.model, "*.v_proj", share=0.2, name=f"chosen{len(self.done)}")

    def train(self):
        regions = [address for address in snn.leaves(self.model) if ":" in address]
        if regions := [address for address in regions if not address.endswith(":rest")]:
            snn.train_only(self.model, *regions)
            train(self.model, self.probe(), steps=1)

    def merge(self):
        snn.merge(self.model)

    def reload(self):
        hf.save(self.model, self.tokenizer, self.folder / "saved")
        loaded, tokenizer = hf.load(self.folder / "saved")
        theirs = loaded.state_dict()
        for key, values in self.model.state_dict().items():
            assert torch.equal(theirs[key], values), (self.name, self.done, key)
        assert loaded.config.vocab_size == self.model.config.vocab_size
        assert tokenizer.get_vocab() == self.tokenizer.get_vocab()
        self.model, self.tokenizer = loaded, tokenizer


@large
@pytest.mark.filterwarnings("ignore:.*(peft_config|no tokens for)")
@pytest.mark.parametrize("seed", range(24))
def test_a_folder_reproduces_any_history(seed, tmp_path):
    history = History(seed, tmp_path)
    history.run()
    history.reload()


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "bert", "bart", "t5", "qwen-padded"])
def test_nothing_of_an_unchanged_checkpoint_is_saved(name, base, folder, caplog, capfd):
    model, tokenizer = from_base(base, name, dtype=torch.bfloat16)
    hf.add_tokens(model, tokenizer, TOKENS)
    capfd.readouterr(), caplog.clear()
    numbers, verbosity = torch.get_rng_state(), tf.logging.get_verbosity()
    with caplog.at_level(logging.WARNING):
        hf.save(model, tokenizer, folder)
    assert whole_tensors(folder) == set()
    assert torch.equal(numbers, torch.get_rng_state()) and verbosity == tf.logging.get_verbosity()
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")


def test_positions_that_are_computed_and_in_no_checkpoint_are_not_saved(base, folder):
    config = tf.MarianConfig(vocab_size=WORDS, decoder_start_token_id=0, **BART)
    tf.MarianMTModel(config).save_pretrained(base)
    model = tf.MarianMTModel.from_pretrained(base)
    hf.split_tokens(model, [4])
    hf.save(model, None, folder)
    assert whole_tensors(folder) == set()
    assert_comes_back(model, folder)


def test_a_lora_that_was_merged_first_is_saved_and_explained_once(base, folder):
    model, tokenizer = from_base(base)
    model = merged_lora(model)
    hf.add_tokens(model, tokenizer, TOKENS)
    with pytest.warns(UserWarning, match="q_proj.*revision=, subfolder=, variant="):
        hf.save(model, tokenizer, folder)
    hf.save(model, tokenizer, folder)
    assert whole_tensors(folder) == {"model.layers.0.self_attn.q_proj.weight"}
    assert_comes_back(model, folder, PROBE)


@large
@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("how", ["by hand", "by PEFT"])
def test_a_head_that_was_untied_comes_back(how, base, folder):
    model, tokenizer = from_base(base)
    if how == "by hand":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach() * 2)
    else:
        model = merged_lora(model, modules_to_save=["lm_head"])
    hf.add_tokens(model, tokenizer, TOKENS)
    hf.save(model, tokenizer, folder)
    assert_comes_back(model, folder, PROBE)


@pytest.mark.parametrize("size", [WORDS - 3, WORDS + 3])
def test_a_resized_table_is_not_saved_if_regions_hold_its_new_rows(size, base, folder):
    model, tokenizer = from_base(base, "phi")
    tokenizer.add_tokens(TOKENS)
    model.resize_token_embeddings(size, mean_resizing=False)
    hf.split_tokens(model, range(size - 3, size))
    hf.save(model, tokenizer, folder)
    assert whole_tensors(folder) == set()
    assert_comes_back(model, folder, [9, size - 1])


@large
@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("where", [{"subfolder": "inner"}, {"variant": "other"}], ids=str)
def test_a_subfolder_or_variant_comes_back(where, given, base, folder, tmp_path):
    inner = make_base(base) / where.get("subfolder", "")
    tiny("llama", seed=1).save_pretrained(inner, variant=where.get("variant"))
    model, tokenizer = from_base(base, **where)
    snn.choose(model, share=0.2)
    hf.save(model, tokenizer, folder, **where if given else {})
    assert_comes_back(model, folder)
    assert_comes_back(model, folder, base=shutil.copytree(base, tmp_path / "copy"))
    assert bool(whole_tensors(folder)) != given
    if given:
        assert where.items() <= json.loads((folder / "slicenn.json").read_text())["base"].items()
        hf.save(*hf.load(folder), folder)
        assert whole_tensors(folder) == set()


def test_an_unknown_option_is_refused(base, folder):
    with pytest.raises(SliceError, match=r"no option 'revison'.*revision="):
        hf.save(*from_base(base), folder, revison="v2")


@pytest.mark.parametrize("harm", ["moved", "damaged", "all damaged"])
def test_without_its_checkpoint_a_save_keeps_everything(harm, base, folder, tmp_path):
    model, tokenizer = from_base(base)
    model = merged_lora(model)
    model.resize_token_embeddings(WORDS + 8, mean_resizing=False)
    hf.add_tokens(model, tokenizer, TOKENS)
    copy = shutil.copytree(base, tmp_path / "copy")
    if harm == "moved":
        shutil.rmtree(base)
    else:
        for file in list(base.glob("model.*" if harm == "damaged" else "*")):
            file.unlink()  # the model has its weights mapped into memory
            file.write_text("cut")
    with pytest.warns(UserWarning, match="cannot open the checkpoint"):
        hf.save(model, tokenizer, folder)
    assert_comes_back(model, folder, PROBE, base=copy)


def test_a_checkpoint_that_was_read_may_go(base, folder, tmp_path):
    model, tokenizer = trained_from(base)
    hf.save(model, tokenizer, folder)
    moved = shutil.move(base, tmp_path / "moved")
    hf.save(model, tokenizer, folder)
    assert whole_tensors(folder) == set()
    assert_comes_back(model, folder, PROBE, base=moved)


@large
@pytest.mark.parametrize("moves_first", [False, True])
def test_a_relative_path_outlasts_a_change_of_directory(moves_first, base, folder, monkeypatch):
    monkeypatch.setattr("huggingface_hub.repo_exists", lambda name: False)
    monkeypatch.chdir(make_base(base).parent)
    model, tokenizer = from_base(base.relative_to(base.parent))
    folder.mkdir()
    monkeypatch.chdir(folder if moves_first else ".")
    hf.add_tokens(model, tokenizer, TOKENS)
    monkeypatch.chdir(folder)
    before = files_in(base)
    with pytest.raises(SliceError, match="is the model's base"):
        hf.export_merged(model, tokenizer, base)
    hf.save(model, tokenizer, folder)
    assert files_in(base) == before and "base_model:" not in (folder / "README.md").read_text()
    assert_comes_back(model, folder, PROBE, **{"base": base} if moves_first else {})


@large
@pytest.mark.parametrize("changed", [False, True])
def test_a_layer_that_is_offloaded_to_disk_is_compared(changed, base, folder, tmp_path):
    from accelerate import dispatch_model

    places = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    places["model.layers"] = "disk"
    if changed:
        model, tokenizer = from_base(base)
        model = dispatch_model(merged_lora(model), places, offload_dir=tmp_path / "offloaded")
    else:
        model, tokenizer = from_base(base, device_map=places, offload_folder=tmp_path / "offloaded")
    hf.add_tokens(model, tokenizer, TOKENS)
    snn.train_only(model, "new")
    train(model, PROBE)
    hf.save(model, tokenizer, folder)
    assert len(whole_tensors(folder)) == changed
    assert_comes_back(model, folder, PROBE)


def test_a_packed_checkpoint_is_compared_in_its_floats(base, folder, tmp_path):
    packed, tokenizer = from_base(base, quantization_config=NF4, device_map="cpu")
    packed.save_pretrained(tmp_path / "packed")
    model = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "packed", device_map="cpu")
    model.model.norm.weight.data += 1
    hf.add_tokens(model, tokenizer, TOKENS)
    with pytest.warns(UserWarning, match="'model.norm.weight' had other values"):
        hf.save(model, tokenizer, folder)
    assert whole_tensors(folder) == {"model.norm.weight"}


def test_a_table_of_token_types_in_another_size_comes_back(base, folder):
    model, tokenizer = from_base(base, "bert", type_vocab_size=4, ignore_mismatched_sizes=True)
    hf.add_tokens(model, tokenizer, TOKENS)
    hf.save(model, tokenizer, folder)
    assert_comes_back(model, folder, PROBE)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_a_half_precision_classifier_with_a_lora_and_then_regions_comes_back(name, base, folder):
    cls, target = tf.AutoModelForSequenceClassification, "query" if name == "bert" else "q_proj"
    model = cls.from_pretrained(make_base(base, name), dtype=torch.bfloat16)
    model = peft.get_peft_model(model, lora_config(task_type="SEQ_CLS", target_modules=[target]))
    snn.choose(model, share=0.2)
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data += torch.randn_like(parameter) / 100
    hf.save(model, None, folder)
    loaded, _ = hf.load(folder)
    assert torch.equal(outputs(loaded, OLD_PROBE), outputs(model.eval(), OLD_PROBE))
    regions = [snn.leaves(either, "chosen") for either in (loaded, model)]
    torch.testing.assert_close(*regions, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}], ids=str)
def test_a_norm_that_was_kept_wider_is_not_rounded(options, base, folder):
    model, tokenizer = from_base(base, "gpt2", dtype=torch.bfloat16)
    hf.add_tokens(model, tokenizer, TOKENS)
    model.transformer.ln_f.float().weight.data += 0.001
    hf.save(model, tokenizer, folder)
    loaded, _ = hf.load(folder, **options)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
