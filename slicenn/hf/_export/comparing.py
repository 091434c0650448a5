"""Opening an export as its user would, and comparing its output with the trained model's."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import Tensor, nn

from slicenn._core.folders.description import Base
from slicenn._core.folders.hub import PEFT_CONFIG
from slicenn._core.tokenizer.aliases import Json
from slicenn.hf._model.running import sample_inputs
from slicenn.hf._model.settings import base_of, model_dtype, pretrained_model
from slicenn.hf._model.tables import vocabulary_or_none


class Reference(NamedTuple):
    """What a trained model computes from a sample input, which has some of its new tokens."""

    base: Base
    base_options: Json  # what the user of an adapter passes, to load the base as it was trained
    inputs: dict[str, Tensor]
    output: Tensor
    output_name: str  # "logits", or the name of the model's first output


def reference_of(model: nn.Module) -> Reference | None:
    """None if there is no sample input for this kind of model."""
    pretrained, vocabulary = pretrained_model(model), vocabulary_or_none(model)
    assert pretrained is not None
    ids = [] if vocabulary is None else sorted(vocabulary.ids_in_regions())
    inputs = sample_inputs(pretrained, ids)
    if inputs is None:
        return None
    options = {"dtype": model_dtype(pretrained), "num_labels": pretrained.config.num_labels}
    return Reference(base_of(pretrained), options, inputs, *_first_output(model, inputs))


def largest_difference(reference: Reference, folder: Path, trust_remote_code: bool) -> float:
    """Open an exported model or adapter without slicenn, and run it on the reference's input."""
    if (folder / PEFT_CONFIG).is_file():
        from peft import AutoPeftModel

        cls, options = AutoPeftModel, reference.base_options
    else:
        cls, options = getattr(transformers, str(reference.base.class_name)), {"dtype": "auto"}
    # PEFT would take a relative path for a Hub id too, and look for a tokenizer there.
    model = cls.from_pretrained(
        str(folder.resolve()), trust_remote_code=trust_remote_code, **options
    )
    output, _ = _first_output(model, {name: x.cpu() for name, x in reference.inputs.items()})
    # PEFT gives a row to every token of the tokenizer, even to one that the model never had.
    return float((output[..., : reference.output.shape[-1]] - reference.output).abs().max())


@torch.no_grad()
def _first_output(model: nn.Module, inputs: dict[str, Tensor]) -> tuple[Tensor, str]:
    outputs = model(**inputs, return_dict=True)
    name = "logits" if "logits" in outputs else next(iter(outputs))
    return outputs[name].float().cpu(), name
