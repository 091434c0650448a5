"""Whether an export gives the trained model's outputs, when it is opened as its user would."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from slicenn._core.errors import SliceError
from slicenn._core.folders import hub
from slicenn._core.tokenizer.aliases import Json, Tokenizer
from slicenn.hf._model import settings
from slicenn.hf._model.running import Sample, main_output, within_rounding
from slicenn.hf._model.tables import vocabulary_or_none


class Reference(NamedTuple):
    """What a trained model computes from a sample that has some of its new tokens.

    It holds no part of the model, so that memory need hold only one at a time.
    """

    class_name: str
    inputs: dict[str, Tensor] | str  # a text, if the output is a sentence encoder's embedding
    output: Tensor
    dtype: torch.dtype  # the narrowest that the model computes in
    adapter_options: Json  # what the user of an adapter passes, to load the base as it was trained

    @classmethod
    def of(cls, model: nn.Module, tokenizer: Tokenizer | None) -> Reference | None:
        """None if there is no sample for the model. With a tokenizer, an encoder embeds a text."""
        pretrained, vocabulary = settings.pretrained_model(model), vocabulary_or_none(model)
        ids = [] if vocabulary is None else sorted(vocabulary.ids_in_regions())[-16:]
        if pretrained is None or (sample := Sample.of(pretrained, ids)) is None:
            return None
        base, dtype = settings.base_of(pretrained), settings.model_dtype(pretrained)
        options = {"dtype": dtype, "num_labels": pretrained.config.num_labels}
        dtype = torch.bfloat16 if base.quantization else dtype
        reference = cls(str(base.class_name), *sample, dtype, options)
        if tokenizer is None or not hasattr(encoder := settings.sentence_model(model), "encode"):
            return reference
        text = tokenizer.decode(sample.inputs["input_ids"][0].flip(0))  # it may be cut short
        return reference._replace(inputs=text, output=_embedding(encoder, text))

    def difference(self, folder: Path, trust_remote_code: bool) -> float:
        """Open an export as its user would, and return its largest difference on the sample.

        Raises:
            SliceError: If it does not open, or differs by more than its dtype explains.
        """
        try:
            model = self._open(folder.resolve(), trust_remote_code)
            if isinstance(self.inputs, str):
                output = _embedding(model, self.inputs)
            else:
                output = main_output(model, {name: x.cpu() for name, x in self.inputs.items()})
        except Exception as error:  # the libraries' errors share no other class
            raise SliceError(
                f"the export does not run ({hub.first_line(error)}), so nothing was written."
            ) from error
        # PEFT gives a row to every token of the tokenizer, even to one that the model never had.
        output = output[..., : self.output.shape[-1]]
        dtype = max(self.dtype, next(model.parameters()).dtype, key=lambda d: torch.finfo(d).eps)
        fits = output.shape == self.output.shape
        difference = float((output - self.output).nan_to_num(0).abs().max()) if fits else torch.inf
        if not within_rounding(output, self.output, dtype):
            raise SliceError(
                f"the export differs from the trained model by {difference:.3g}, which is more "
                f"than {dtype} explains, so nothing was written. Use the saved folder with slicenn."
            )
        return difference

    def _open(self, folder: Path, trust_remote_code: bool) -> nn.Module:
        path, options = str(folder), Json(trust_remote_code=trust_remote_code)
        if isinstance(self.inputs, str):
            from sentence_transformers import SentenceTransformer

            return SentenceTransformer(path, device="cpu", **options)
        if (folder / hub.PEFT_CONFIG).is_file():
            from peft import AutoPeftModel

            return AutoPeftModel.from_pretrained(path, **options, **self.adapter_options)
        return getattr(transformers, self.class_name).from_pretrained(path, dtype="auto", **options)


def _embedding(encoder: Any, text: str) -> Tensor:
    return encoder.encode([text], convert_to_tensor=True, show_progress_bar=False).float().cpu()
