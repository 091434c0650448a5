"""Seeing that a model computes and reopens the same once its tokens have new ids.

No setting tells that a model's code hashes its ids, or has some written into it. A sample does.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from slicenn._core import architectures
from slicenn._core.errors import SliceError, listing
from slicenn._core.folders.hub import first_line
from slicenn.hf._model import config_fields
from slicenn.hf._model.running import sample_inputs

_TEXT_INPUTS = ("input_ids", "decoder_input_ids")


class TrimCheck:
    """What a model gives for some ordinary tokens, taken before it is cut to the rows `kept`."""

    def __init__(self, model: PreTrainedModel, kept: Sequence[int], ordinary: Sequence[int]):
        self._model, self._kept = model, torch.tensor(kept)
        self._reopens = not _misfits(model)
        self._inputs: dict[str, Tensor] = {}
        self._before: Tensor | None = None
        if any(hasattr(module, architectures.RESCALES_IN_FORWARD) for module in model.modules()):
            return
        try:
            self._inputs = sample_inputs(model) or {}
            for name in self._inputs.keys() & _TEXT_INPUTS:
                sample = self._inputs[name]
                picks = torch.linspace(len(ordinary) - 1, 0, sample.shape[1]).long()
                self._inputs[name] = torch.tensor(ordinary)[picks][None].to(sample.device)
            self._before = _output(model, self._inputs)
        except Exception:  # it needs other inputs, so only its settings can be checked
            return

    def verify(self) -> None:
        """Refuse a model that has been cut, if it is not the same."""
        name = type(self._model).__name__
        if self._reopens and (misfits := _misfits(self._model)):
            raise SliceError(
                f"a {name} cannot be trimmed: from its config it would reopen with other shapes "
                f"at {listing(misfits, 3)}."
            )
        if self._before is None:
            return
        inputs = {
            key: torch.searchsorted(self._kept.to(x.device), x) if key in _TEXT_INPUTS else x
            for key, x in self._inputs.items()
        }
        try:
            after = _output(self._model, inputs)
        except Exception as error:
            raise SliceError(
                f"a {name} cannot be trimmed: it would no longer run ({first_line(error)})."
            ) from error
        if not self._agree(self._before, after):
            raise SliceError(
                f"a {name} cannot be trimmed: it computes with the ids themselves, and would give "
                "other outputs once they have changed."
            )

    def _agree(self, before: Tensor, after: Tensor) -> bool:
        if before.shape != after.shape:  # they are logits, which some heads have normalized
            before = before[..., self._kept[: after.shape[-1]]].log_softmax(-1)
            after = after.log_softmax(-1)
        # A shorter head may round differently.
        rounding = torch.finfo(self._model.dtype).eps ** 0.5
        spread = float(before.nan_to_num(0, 0, 0).std())
        return torch.allclose(after, before, rounding, rounding * spread, equal_nan=True)


def _misfits(model: PreTrainedModel) -> list[str]:
    """The paths at which a model that is built from the config has parameters of another shape."""
    built = config_fields.shapes_with(model, {})
    own = model.named_parameters(remove_duplicate=False)
    return [path for path, parameter in own if built.get(path) != tuple(parameter.shape)]


@torch.no_grad()
def _output(model: PreTrainedModel, inputs: dict[str, Tensor]) -> Tensor:
    """Run a copy that shares the model's tensors and layers, but not its configs and containers.

    A pass may change those: on a short text, BigBird gives up its sparse attention for good.
    """
    layers = [module for module in model.modules() if next(module.children(), None) is None]
    modes = [layer.training for layer in layers]
    shared = {id(part): part for part in (*layers, *model.parameters(), *model.buffers())}
    try:
        with torch.random.fork_rng([]):  # some models hash at random
            outputs = copy.deepcopy(model, shared).eval()(**inputs, return_dict=True)
    finally:
        for layer, mode in zip(layers, modes, strict=True):
            layer.training = mode
    return outputs["logits" if "logits" in outputs else 0].float().cpu()
