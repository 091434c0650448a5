"""An export is the checkpoint's folder with what changed, and the base's clients open it."""

import json
import os
import shutil
import signal

import peft
import pytest
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import save_file
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, hf
from tests.hf.checkpoints import OLD_PROBE, PROBE, editing, files_in
from tests.hf.commands.test_command import difference, run
from tests.hf.export.test_peft_export import nudge
from tests.hf.models import TOKENS, WORDS, outputs
from tests.hf.published import CONFIGS, FILES, STALE_FILES, TEXT, publish, stored_tensors
from tests.hf.vocabularies import ENGLISH, pair

AUTO_CLASSES = {
    "decoder": tf.AutoModelForCausalLM,
    "experts": tf.AutoModelForCausalLM,
    "vision": tf.AutoModelForImageTextToText,
    "speech": tf.AutoModelForSpeechSeq2Seq,
    "pretrained": tf.AutoModelForMaskedLM,
}


def trained(base, cls, **options):
    model, tokenizer = cls.from_pretrained(base, **options), tf.AutoTokenizer.from_pretrained(base)
    hf.add_tokens(model, tokenizer, TOKENS)
    snn.choose(model, share=0.2)
    snn.train_only(model, "new", "chosen")
    nudge(model)
    return model, tokenizer


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def inputs_from(folder, kind):
    """What the folder's own processor makes of a text with a new token, and an image or a sound."""
    text = "w9 <a> w4 <c>"
    if kind == "vision":
        image = Image.new("RGB", (20, 12), "red")
        processor = tf.AutoProcessor.from_pretrained(folder)
        inputs = processor(images=image, text=f"w{WORDS - 1} {text}", return_tensors="pt")
        return {name: inputs[name] for name in ("input_ids", "pixel_values")}
    ids = tf.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    assert ids.tolist() == [[9, WORDS, 4, WORDS + 2]]
    if kind != "speech":
        return {"input_ids": ids}
    extractor = tf.AutoFeatureExtractor.from_pretrained(folder)
    sound = extractor(torch.arange(800).sin().numpy(), sampling_rate=16_000, return_tensors="pt")
    return {"decoder_input_ids": ids, **sound}


@pytest.mark.filterwarnings("ignore:.*(timestamp|mel filter)")
@pytest.mark.parametrize("kind", AUTO_CLASSES)
def test_an_export_differs_from_its_checkpoint_only_in_what_changed(kind, base, folder):
    model, tokenizer = trained(publish(kind, base, max_shard_size="8KB"), AUTO_CLASSES[kind])
    hf.export_merged(model, tokenizer, folder)

    inputs = inputs_from(folder, kind)
    assert_close(AUTO_CLASSES[kind].from_pretrained(folder)(**inputs)[0], model(**inputs)[0])
    expected = config_in(base)
    expected.get("text_config", expected)["vocab_size"] += len(TOKENS)
    assert config_in(folder) == expected
    before, after = stored_tensors(base), stored_tensors(folder)
    assert {k: file for k, (file, _) in after.items()} == {k: f for k, (f, _) in before.items()}
    old, new = files_in(base), files_in(folder)
    assert all(new[name] == old[name] for name in ["LICENSE", "README.md", *FILES.get(kind, ())])
    assert new.get("generation_config.json") == old.get("generation_config.json")
    assert new.keys().isdisjoint(STALE_FILES)


@pytest.mark.filterwarnings("ignore:.*(timestamp|mel filter)")
@pytest.mark.parametrize("kind", ["experts", "vision", "speech"])
def test_the_command_exports_a_saved_folder(kind, base, folder, tmp_path):
    model, tokenizer = trained(publish(kind, base), AUTO_CLASSES[kind])
    if kind == "vision":
        processor = tf.AutoProcessor.from_pretrained(base)
        processor.tokenizer = tokenizer
    hf.save(model, processor if kind == "vision" else tokenizer, tmp_path / "tuned")
    assert difference(run("export", tmp_path / "tuned", folder)) < 1e-4
    inputs = inputs_from(folder, kind)
    assert_close(AUTO_CLASSES[kind].from_pretrained(folder)(**inputs)[0], model(**inputs)[0])
    assert all(files_in(folder)[name] == files_in(base)[name] for name in FILES.get(kind, ()))


@pytest.mark.parametrize("kind", ["decoder", "vision"])
def test_an_unchanged_tokenizer_or_processor_keeps_the_checkpoint_s_files(kind, base, folder):
    with editing(publish(kind, base) / "tokenizer_config.json") as config:
        config["chat_template"] = "theirs"
    processor = tf.AutoProcessor.from_pretrained(base)
    hf.export_merged(AUTO_CLASSES[kind].from_pretrained(base), processor, folder)
    old, new = files_in(base), files_in(folder)
    different = {name for name in new if new[name] != old.get(name)}
    assert different <= {"config.json", "model.safetensors", ".slicenn-files.json"}


def test_a_changed_tokenizer_is_spelled_as_transformers_4_reads_it(base, folder):
    (publish("decoder", base) / "special_tokens_map.json").write_text('{"eos_token": "w2"}')
    model, tokenizer = trained(base, tf.AutoModelForCausalLM)
    tokenizer.add_special_tokens({"additional_special_tokens": ["w5"], "eos_token": "w6"})
    hf.export_merged(model, tokenizer, folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert config["additional_special_tokens"] == ["w5"] and not config.get("extra_special_tokens")
    served = tf.AutoTokenizer.from_pretrained(folder)
    assert (served.eos_token, served.all_special_ids) == ("w6", tokenizer.all_special_ids)


def test_a_processor_s_new_chat_template_replaces_the_old_one(base, folder):
    (publish("vision", base) / "chat_template.json").write_text('{"chat_template": "old"}')
    model, tokenizer = trained(base, AUTO_CLASSES["vision"])
    hf.export_merged(model, tokenizer, folder)
    processor = tf.AutoProcessor.from_pretrained(folder)
    assert processor.chat_template == "old"
    processor.chat_template = "new"
    hf.export_merged(model, processor, folder)
    assert tf.AutoProcessor.from_pretrained(folder).chat_template == "new"


OWN_CODE = """
from transformers import Qwen3MoeForCausalLM

class Doubled(Qwen3MoeForCausalLM):
    def forward(self, input_ids, **options):
        result = super().forward(input_ids, **options)
        result.logits = 2 * result.logits
        return result
"""


def test_a_model_s_own_code_comes_along(base, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "py"))
    monkeypatch.syspath_prepend(tmp_path / "py")
    (publish("experts", base) / "doubled.py").write_text(OWN_CODE)
    with editing(base / "config.json") as config:
        config["auto_map"] = {"AutoModelForCausalLM": "doubled.Doubled"}
        config["architectures"] = ["Doubled"]
    model, tokenizer = trained(base, tf.AutoModelForCausalLM, trust_remote_code=True)
    hf.save(model, tokenizer, tmp_path / "tuned")
    assert difference(run("export", tmp_path / "tuned", folder, "--trust-remote-code")) < 1e-4
    served = tf.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert type(served).__name__ == "Doubled"
    assert_close(served(torch.tensor([PROBE])).logits, model(torch.tensor([PROBE])).logits)


def test_changed_values_keep_the_checkpoint_s_spelling(base, folder):
    config = tf.AutoConfig.from_pretrained(publish("decoder", base), rms_norm_eps=0.1)
    if hasattr(config, "rope_parameters"):
        config.rope_parameters["sliding_attention"]["rope_theta"] = 3.0
    else:
        config.rope_local_base_freq = 3.0
    model = tf.AutoModelForCausalLM.from_pretrained(base, config=config)
    hf.export_merged(model, None, folder)
    assert config_in(folder) == config_in(base) | {"rms_norm_eps": 0.1, "rope_local_base_freq": 3}
    assert (folder / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()


@pytest.mark.parametrize(
    "cls", [tf.AutoModel, tf.AutoModelForMaskedLM, tf.AutoModelForTokenClassification]
)
def test_tensors_that_the_class_did_not_load_come_along(cls, base, folder):
    model = cls.from_pretrained(publish("pretrained", base))
    snn.choose(model, "*.query", share=0.2)
    hf.export_merged(model, None, folder)
    ids = torch.tensor([OLD_PROBE])
    for client in (tf.AutoModel, tf.AutoModelForPreTraining):
        assert_close(client.from_pretrained(folder)(ids), client.from_pretrained(base)(ids))
    assert_close(outputs(cls.from_pretrained(folder), OLD_PROBE), outputs(model, OLD_PROBE))
    named = "BertForMaskedLM" if cls is tf.AutoModel else type(model).__name__
    assert config_in(folder)["architectures"] == [named]


def test_a_trimmed_model_keeps_its_pooler(base, folder, tmp_path):
    (text := tmp_path / "text.txt").write_text(f"{ENGLISH[1]}\n" * 40)
    tokenizer = pair("uncased")[1]
    config = tf.BertConfig(**TEXT | {"vocab_size": len(tokenizer)})
    tf.BertForPreTraining(config).save_pretrained(base)
    tokenizer.save_pretrained(base)
    with editing(base / "config.json") as fields:
        fields["architectures"] = ["BertForMaskedLM"]  # as in bert-base-uncased
    result = run("trim", base, text, "--min-count", 1, "--out", folder)
    assert result.exit_code == 0, result.output
    assert config_in(folder)["vocab_size"] < len(tokenizer)
    pooled = []
    for source in (base, folder):
        ids = tf.AutoTokenizer.from_pretrained(source)(ENGLISH[1], return_tensors="pt").input_ids
        pooled.append(tf.AutoModel.from_pretrained(source)(ids).pooler_output)
    assert_close(*pooled)


def test_tensors_that_no_longer_fit_stay_behind(base, folder):
    model, tokenizer = trained(publish("pretrained", base), tf.AutoModel, num_hidden_layers=1)
    hf.export_merged(model, tokenizer, folder)
    lost = stored_tensors(base).keys() - stored_tensors(folder).keys()
    assert {key for key in lost if ".layer.1." not in key} == {"cls.predictions.bias"}
    assert not any(".layer.1." in key for key in stored_tensors(folder))
    assert config_in(folder)["architectures"] == ["BertModel"]
    assert_close(outputs(tf.AutoModel.from_pretrained(folder), PROBE), outputs(model, PROBE))


def test_a_head_on_a_checkpoint_without_one_keeps_its_pooler(base, folder):
    model, tokenizer = trained(publish("encoder", base), tf.AutoModelForTokenClassification)
    hf.export_merged(model, tokenizer, folder)
    served = tf.AutoModelForTokenClassification.from_pretrained(folder)
    assert_close(outputs(served, PROBE), outputs(model, PROBE))
    pooler = tf.AutoModel.from_pretrained(folder).pooler.dense.weight
    assert torch.equal(pooler, stored_tensors(base)["pooler.dense.weight"][1])


def test_an_old_checkpoint_leaves_no_stale_tensor_under_an_old_name(base, folder):
    tensors = {k: t for k, (_, t) in stored_tensors(publish("pretrained", base)).items()}
    tensors["cls.predictions.decoder.weight"] = tensors["bert.embeddings.word_embeddings.weight"]
    renamed = {key.replace("Norm.weight", "Norm.gamma"): t for key, t in tensors.items()}
    torch.save(renamed, base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    model = tf.AutoModelForMaskedLM.from_pretrained(base)
    nudge(model)
    hf.export_merged(model, None, folder)
    assert len(stored_tensors(folder)) == len(renamed)
    served = tf.AutoModelForMaskedLM.from_pretrained(folder)
    assert_close(outputs(served, OLD_PROBE), outputs(model, OLD_PROBE))


def test_a_tied_head_that_precedes_the_embedding_is_stored_once(base, folder):
    tf.XLMRobertaForMaskedLM(tf.XLMRobertaConfig(**TEXT)).save_pretrained(base)
    hf.export_merged(tf.AutoModelForMaskedLM.from_pretrained(base), None, folder)
    assert stored_tensors(folder).keys() == stored_tensors(base).keys()


def test_one_part_of_a_checkpoint_is_exported_in_the_whole(base, folder):
    config = tf.CLIPConfig(
        text_config=TEXT | {"eos_token_id": 3}, vision_config=CONFIGS["vision"]["vision_config"]
    )
    publish("pretrained", base)
    tf.CLIPModel(config).save_pretrained(base)
    model, tokenizer = trained(base, tf.CLIPTextModel)
    hf.export_merged(model, tokenizer, folder)
    assert_close(outputs(tf.CLIPTextModel.from_pretrained(folder), PROBE), outputs(model, PROBE))
    whole, report = tf.CLIPModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_close(whole.text_model(torch.tensor([PROBE]))[0][0], outputs(model, PROBE))


@pytest.mark.parametrize(
    ("loaded", "dtype", "expected"),
    [
        (torch.float32, None, torch.float32),
        (torch.float32, "auto", torch.bfloat16),
        (torch.bfloat16, "float32", torch.float32),
        (torch.bfloat16, torch.float16, torch.float16),
    ],
)
def test_the_dtype_is_the_one_asked_for(loaded, dtype, expected, base, folder):
    tensors = {k: t for k, (_, t) in stored_tensors(publish("decoder", base, "bfloat16")).items()}
    save_file(
        tensors | {"model.norm.weight": torch.randn(16)},
        base / "model.safetensors",
        {"format": "pt"},
    )
    model = tf.AutoModelForCausalLM.from_pretrained(base, dtype=loaded)
    snn.split(model, "*.up_proj", {"wide": snn.at[:2]}, dtype=torch.float32)
    snn.train_only(model, "wide")
    nudge(model)
    hf.export_merged(model, None, folder, dtype=dtype)
    tensors = {key: tensor for key, (_, tensor) in stored_tensors(folder).items()}
    assert tensors.pop("model.norm.weight").dtype == torch.float32  # as its makers kept it
    assert {tensor.dtype for tensor in tensors.values()} == {expected}
    assert tf.AutoModelForCausalLM.from_pretrained(folder, dtype="auto").dtype == expected
    path = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(tensors[path][:2], snn.leaf(model, f"{path}:wide").to(expected))


def test_a_dtype_that_cannot_hold_the_weights_is_refused(base, folder):
    model = tf.AutoModelForCausalLM.from_pretrained(publish("decoder", base))
    torch.nn.init.constant_(model.model.norm.weight, 1e6)
    for dtype, message in [
        ("float16", "overflows"),
        (torch.int8, "expected"),
        ("bf16", "expected"),
    ]:
        with pytest.raises(SliceError, match=message):
            hf.export_merged(model, None, folder, dtype=dtype)
    assert not folder.exists()


def test_the_user_s_files_stay_where_the_base_has_the_same_names(base, folder):
    model, tokenizer = trained(publish("decoder", base), tf.AutoModelForCausalLM)
    folder.mkdir()
    (folder / "README.md").write_text("mine")
    for _ in range(2):
        hf.export_merged(model, tokenizer, folder)
    assert [(folder / name).read_text() for name in ("README.md", "LICENSE")] == ["mine", "Apache"]


def test_an_export_inside_its_base_does_not_copy_itself(base, tmp_path):
    hf.save(*trained(publish("decoder", base), tf.AutoModelForCausalLM), tmp_path / "tuned")
    for folder in (tmp_path / "outside", base / "inside"):
        difference(run("export", tmp_path / "tuned", folder))
    assert files_in(base / "inside").keys() == files_in(tmp_path / "outside").keys()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_export_that_is_killed_leaves_the_earlier_one(base, folder):
    model, tokenizer = trained(publish("decoder", base), tf.AutoModelForCausalLM)
    hf.export_merged(model, tokenizer, folder)
    (folder / "notes.txt").write_text("mine")
    before = files_in(folder)
    nudge(model)
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            tokenizer.save_pretrained = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            hf.export_merged(model, tokenizer, folder)
        finally:
            os._exit(0)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1]) and files_in(folder).items() > before.items()
    hf.export_merged(model, tokenizer, folder)
    assert files_in(folder).keys() == before.keys()
    served = tf.AutoModelForCausalLM.from_pretrained(folder)
    assert_close(outputs(served, PROBE), outputs(model, PROBE))


def test_a_relative_base_is_not_overwritten_after_a_change_of_directory(base, monkeypatch):
    monkeypatch.chdir(publish("decoder", base).parent)
    model, tokenizer = trained(base.relative_to(base.parent), tf.AutoModelForCausalLM)
    monkeypatch.chdir(base / "onnx")
    before = files_in(base)
    for export in (hf.export_merged, lambda m, t, f: hf.export_peft(m, f, t)):
        with pytest.raises(SliceError, match="is the model's base"):
            export(model, tokenizer, "..")
    assert files_in(base) == before


def test_a_model_whose_base_is_gone_still_exports(base, folder):
    model, tokenizer = trained(publish("experts", base), tf.AutoModelForCausalLM)
    shutil.rmtree(base)
    with pytest.warns(UserWarning, match="is gone"):
        hf.export_merged(model, tokenizer, folder)
    served = tf.AutoModelForCausalLM.from_pretrained(folder)
    assert_close(outputs(served, PROBE), outputs(model, PROBE))


def test_an_adapter_whose_base_is_gone_says_what_it_may_lack(base, folder):
    model, _ = trained(publish("pretrained", base), tf.AutoModel)
    shutil.rmtree(base)
    with pytest.warns(UserWarning, match="only what changed after"):
        hf.export_peft(model, folder)
    assert (folder / "adapter_model.safetensors").is_file()


@pytest.mark.parametrize("with_lora", [False, True])
def test_memory_holds_one_block_of_layers_at_a_time(with_lora, base, folder):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 8}
    tf.LlamaForCausalLM(
        tf.LlamaConfig(num_attention_heads=2, vocab_size=WORDS, **sizes)
    ).save_pretrained(base)
    model = tf.AutoModelForCausalLM.from_pretrained(base)
    size = model.get_memory_footprint()
    if with_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["up_proj"]))
    else:
        snn.choose(model, "*.mlp.*", share=0.02)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        hf.export_merged(model, None, folder)
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    assert 0 < torch.tensor([n for _, n in changes]).cumsum(0).max() < size / 5
