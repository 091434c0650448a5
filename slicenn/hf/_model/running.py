"""A small input for a transformers model, to see what it computes."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

_TOKENS = 16


def sample_inputs(model: PreTrainedModel, ids: Sequence[int] = ()) -> dict[str, Tensor] | None:
    """Seeded arguments for a forward pass on text, an image or a sound; None for any other model.

    A text ends with up to 16 of `ids`, after as many ordinary tokens.
    """
    config, generator = model.config, torch.Generator().manual_seed(0)
    takes = inspect.signature(model.forward).parameters
    vocab_size = getattr(config.get_text_config(), "vocab_size", None)
    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", None)
    inputs = {}
    if vocab_size and ("input_ids" in takes or "decoder_input_ids" in takes):
        # The last ids of a vocabulary often stand for images, and need one beside them.
        ordinary = torch.randint(max(1, vocab_size // 2), (_TOKENS,), generator=generator)
        text = torch.tensor([[*ordinary.tolist(), *ids[:_TOKENS]]])
        text = text[:, -(getattr(config, "max_position_embeddings", None) or 0) :]
        inputs = {name: text for name in ("input_ids", "decoder_input_ids") if name in takes}
    needs_image = model.main_input_name == "pixel_values" or not model.can_generate()
    if "pixel_values" in takes and needs_image:
        shape = side if isinstance(side, list | tuple) else [side or 224] * 2
        channels = getattr(vision, "num_channels", 3)
        inputs["pixel_values"] = torch.randn(1, channels, *shape, generator=generator)
    elif model.main_input_name == "input_values":
        inputs["input_values"] = torch.randn(1, 4_000, generator=generator)
    elif config.model_type == "whisper":
        frames = 2 * config.max_source_positions
        inputs["input_features"] = torch.randn(1, config.num_mel_bins, frames, generator=generator)
    if model.main_input_name not in inputs:
        return None
    return {
        name: values.to(model.device, model.dtype if values.is_floating_point() else None)
        for name, values in inputs.items()
    }
