"""Running a model's layers on token ids: all of them, or only the first few."""

from __future__ import annotations

import contextlib
import inspect
import math

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from slicenn._core.errors import SliceError
from slicenn._core.folders.hub import first_line
from slicenn.hf._evaluation.scores import padded
from slicenn.hf._model.running import inference, input_device

_EARLY_SHARE, _FEWEST_EARLY = 0.25, 2  # of the layers


def hidden_states(
    model: PreTrainedModel, rows: list[list[int]], depth: int | None = None
) -> list[Tensor]:
    """Each layer's output, in the model's encoder if it has one. The pass stops at `depth`."""
    body = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    ids, mask = padded(rows, input_device(model))
    inputs = {"input_ids": ids, "attention_mask": mask, **no_cache(body)}
    if depth is None:
        return list(body(**inputs, output_hidden_states=True).hidden_states[1:])
    layer_inputs: list[Tensor] = []

    def collect(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        layer_inputs.extend(arguments[:1])
        if len(layer_inputs) > depth:
            raise _DeepEnough

    with contextlib.ExitStack() as hooks, contextlib.suppress(_DeepEnough):
        for layer in body.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                hooks.enter_context(layer.register_forward_pre_hook(collect))
        body(**inputs, output_hidden_states=False)
    return layer_inputs[1:]


class _DeepEnough(Exception):
    """Ends a forward pass early."""


def early_depth(model: PreTrainedModel) -> int | None:
    """A quarter of the layers, if a pass can be stopped there."""
    states = hidden_states(model, [[5, 6, 7]])
    depth = max(math.ceil(_EARLY_SHARE * len(states)), _FEWEST_EARLY)
    early = hidden_states(model, [[5, 6, 7]], depth)
    is_same = len(early) == depth and torch.equal(early[-1].cpu(), states[depth - 1].cpu())
    return depth if is_same else None


def is_causal(model: PreTrainedModel) -> bool:
    """Whether a token's state ignores what follows it. No setting tells this of every model."""
    try:
        with inference(model):
            states = hidden_states(model, [[5, 6, 7], [5, 8, 9]])[-1].float()
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        raise SliceError(
            f"a {type(model).__name__} gives no hidden states for a text alone "
            f"({first_line(error)}). Pass its text model, or train the rows in your own loop."
        ) from error
    first, _, last = (states[0] - states[1]).norm(dim=-1).tolist()
    return first <= 1e-4 * last


def no_cache(model: PreTrainedModel) -> dict[str, bool]:
    """A checkpointed layer runs twice, and would write its keys and values twice."""
    has_cache = "use_cache" in inspect.signature(model.forward).parameters
    return {"use_cache": False} if has_cache else {}
