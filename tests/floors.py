"""The pytest plugin of `make floors`, which runs `tests/hf` on the packages in floors.txt."""

import fnmatch
import importlib.metadata
import re
from pathlib import Path

import pytest
from packaging.version import Version

# The tests that these versions cannot run, with or without slicenn.
IMPOSSIBLE = [
    # transformers has no such model, or fails on the stock one as the test builds it.
    "test_a_table_for_each_layer_follows",
    "test_a_sample_of_the_sweep[Apertus*",
    "test_a_sample_of_the_sweep[DeepseekV4*",
    "test_a_sample_of_the_sweep[Inkling*",
    "test_a_sample_of_the_sweep[Mllama*",
    "test_a_token_that_only_the_embedding_has_keeps_its_row",
    "test_a_shorter_table_gets_only_the_ids_that_it_has",
    "test_of_two_vocabularies_the_tokenizers_grows[*",
    "test_pooling_that_no_field_mends_is_told[Sam3*",
    "test_save_pretrained_gives_a_plain_model_with_its_ties[bart-untied]",
    "test_logits_stay_and_the_result_is_a_stock_model[bart-untied]",
    # Whisper's tokenizer takes only files, and Mixtral's experts are linear layers.
    "test_whisper_learns_a_language_and_keeps_its_timestamps",
    "test_what_no_lora_can_hold_is_refused_even_once_frozen[mixtral*",
    # sentence-transformers opens no adapter's folder, since AutoProcessor needs a config.json.
    "test_an_adapter_opens_as_a_sentence_encoder",
    # torchao cannot compare its tensors.
    "test_tokens_train_travel_and_unload_as_on_floats[*-int[48]-*",
    # diffusers casts no embedding back, so a stock model whose head is tied to one cannot run.
    "test_the_base_in_float8_storage_is_the_base[*-tied]",
    # KTO is experimental.
    "test_the_implied_reference_gives_the_losses_of_a_copy[KTO-*",
    "test_losses_metrics_and_gradients_are_the_stock_trainers[KTO-*",
    "test_a_reference_that_trains_along_is_refused[KTO]",
]
# What these versions say of any model, with or without regions.
NOISE = [
    "Moving the following attributes in the config",
    "Could not find a config file in  -",
    "torch.utils.checkpoint.*use_reentrant",
    "Model has `tie_word_embeddings=True` and a tied layer is part of the adapter",
]


def pytest_configure(config):
    project = (Path(__file__).parent.parent / "pyproject.toml").read_text()
    extra = re.search(r"^hf = \[(.*)\]$", project, re.MULTILINE)[1]
    for name, floor in re.findall(r'"(\w+)>=([\d.]+)"', extra):
        found = Version(importlib.metadata.version(name))
        if found.release[:2] != Version(floor).release[:2]:
            raise pytest.UsageError(f"{name} is {found}, and its floor is {floor}.")
    for message in NOISE:
        config.addinivalue_line("filterwarnings", f"ignore:{message}")


def pytest_collection_modifyitems(config, items):
    patterns = [pattern.replace("[", "[[]", 1) for pattern in IMPOSSIBLE]
    dropped = [i for i in items if any(fnmatch.fnmatchcase(i.name, p) for p in patterns)]
    items[:] = [item for item in items if item not in dropped]
    config.hook.pytest_deselected(items=dropped)
