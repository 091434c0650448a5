"""Comparing a model with the safetensors files of the base that it names.

A model's name does not prove that its weights came from there, and neither transformers 4 nor a
copy of a model keeps a sign of which weights `from_pretrained` drew at random.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from slicenn._core.model import base
from slicenn._core.model.edits import REGION_BITS
from slicenn.hf._model import settings
from slicenn.torch._compat.distributed import gathered
from slicenn.torch._module.weights import ModelIndex, Weight


def of_another_size(model: nn.Module) -> set[str]:
    """The paths of the weights that the base has in another size, and so did not supply."""
    return {
        weight.path
        for weight, stored in _with_stored(ModelIndex(model))
        # transformers transposes some weights as it loads them.
        if math.prod(stored.get_shape()) != math.prod(base.shape_of(weight))
    }


def has_other_values(index: ModelIndex) -> bool:
    """Whether most matrices started with values that are not the base's, as after `from_config`.

    On a sharded model, every rank must call this.
    """
    matches = []
    for weight, stored in _with_stored(index):
        shape = tuple(stored.get_shape())
        if len(shape) == 2 and shape == weight.base_shape and weight.has_rest and weight.has_values:
            last_row = gathered(base.base_values(index.measurer, weight).detach())[-1]
            theirs = stored[shape[0] - 1].float()
            # The tolerance covers a cast to half precision.
            matches.append(torch.allclose(last_row.to(theirs), theirs, rtol=0.01, atol=1e-4))
    return matches.count(False) > matches.count(True)


def _with_stored(index: ModelIndex) -> Iterator[tuple[Weight, Any]]:
    """Each float weight that the base's files hold as floats under its name, with that slice."""
    pretrained = settings.pretrained_model(index.model)
    folder = None if pretrained is None else settings.checkpoint_of(pretrained).folder
    if pretrained is None or folder is None:
        return
    prefix = f"{pretrained.base_model_prefix}."  # a checkpoint may be of the model without its head
    weights = {w.path.removeprefix(prefix): w for w in index.weights if not w.packed}
    for file in sorted(folder.glob("model*.safetensors")):
        with safe_open(file, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118
                weight, stored = weights.get(key.removeprefix(prefix)), tensors.get_slice(key)
                if weight is not None and stored.get_dtype() in REGION_BITS:
                    yield weight, stored
