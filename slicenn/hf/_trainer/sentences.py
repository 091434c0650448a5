"""The trainers of sentence-transformers, which load and save models in their own way."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import nn

from slicenn.hf._model.adapters import adapter_holder
from slicenn.hf._trainer.checkpoint_files import has_regions
from slicenn.torch._module.weights import ModelIndex


def for_sentence_transformers(cls: type) -> type | None:
    """A subclass of the sentence-transformers trainer that `cls` derives from, if there is one."""
    library_classes = [
        base for base in cls.__mro__ if base.__module__.startswith("sentence_transformers.")
    ]
    if not library_classes:
        return None
    stock: Any = library_classes[0]

    class ForSentenceTransformers(stock):
        """The stock methods would load each checkpoint as a whole model."""

        def _load_from_checkpoint(self, checkpoint: str, *args: object) -> None:
            if self._slicenn_is_ours(Path(checkpoint)):
                self._slicenn_resume(Path(checkpoint))
            else:
                super()._load_from_checkpoint(checkpoint, *args)

        def _load_best_model(self) -> None:
            if not self._slicenn_load_best():
                super()._load_best_model()
            elif step := getattr(self.state, "best_global_step", None):
                self.model.model_card_data.set_best_model_step(step)

        def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
            """Beside the regions, write the whole model, which `SentenceTransformer` opens."""
            is_checkpoint = _internal_call and output_dir is not None
            is_spread = self.is_fsdp_enabled or self.is_deepspeed_enabled
            if is_checkpoint or is_spread or not _can_export(self.model):
                super().save_model(output_dir, _internal_call)
                return
            super().save_model(output_dir, _internal_call=True)
            if self.args.should_save:
                self._save(output_dir)
            if self.args.push_to_hub and not _internal_call:
                self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    return ForSentenceTransformers


def _can_export(model: nn.Module) -> bool:
    """Whether it has regions, and `save_pretrained` would write them into the stock weights."""
    is_quantized = any(weight.packed for weight in ModelIndex(model).weights)
    return has_regions(model) and not is_quantized and adapter_holder(model) is None
