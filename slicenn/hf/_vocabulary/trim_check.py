"""Checking that a model computes and reopens the same once its tokens have new ids.

No setting tells that a model's code hashes its ids, or has some written into it. A sample does.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from slicenn._core.errors import SliceError, listing
from slicenn._core.folders.hub import first_line
from slicenn.hf._model import config_fields
from slicenn.hf._model.running import SAMPLE_TOKENS, Sample, main_output, within_rounding


class TrimCheck:
    """A model's output for some of the ids `ordinary`, before it is cut to the rows `kept`."""

    def __init__(self, model: PreTrainedModel, kept: Sequence[int], ordinary: Sequence[int]):
        self._model, self._kept = model, torch.tensor(kept)
        self._reopens = not _shape_mismatches(model)
        picks = torch.linspace(len(ordinary) - 1, 0, SAMPLE_TOKENS).long().tolist()
        self._sample = Sample.of(model, [ordinary[i] for i in picks]) if ordinary else None

    def verify(self) -> None:
        """Refuse the model, which has been cut since, if it is not the same."""
        refusal = f"a {type(self._model).__name__} cannot be trimmed"
        if self._reopens and (paths := _shape_mismatches(self._model)):
            raise SliceError(
                f"{refusal}: from its config it would reopen with other shapes at "
                f"{listing(paths, 3)}."
            )
        if self._sample is None:  # it needs other inputs, so only its settings can be checked
            return
        inputs, before = dict(self._sample.inputs), self._sample.output
        for name in inputs.keys() & {"input_ids", "decoder_input_ids"}:
            inputs[name] = torch.searchsorted(self._kept, inputs[name].cpu()).to(inputs[name])
        try:
            after = main_output(self._model, inputs)
        except Exception as error:
            raise SliceError(f"{refusal}: it would no longer run ({first_line(error)}).") from error
        if before.shape != after.shape:  # they are logits, which some heads have normalized
            before = before[..., self._kept[: after.shape[-1]]].log_softmax(-1)
            after = after.log_softmax(-1)
        if not within_rounding(after, before, self._model.dtype):
            raise SliceError(
                f"{refusal}: it computes with the ids themselves, and would give other outputs "
                "once they have changed."
            )


def _shape_mismatches(model: PreTrainedModel) -> list[str]:
    """The paths at which a model that is built from the config has parameters of another shape."""
    built = config_fields.shapes_with(model, {})
    parameters = model.named_parameters(remove_duplicate=False)
    return [path for path, parameter in parameters if built.get(path) != tuple(parameter.shape)]
