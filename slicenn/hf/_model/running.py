"""Running a model to learn what it computes: on a sample input, and without changing the model."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from slicenn._core import architectures
from slicenn.torch._compat import internals
from slicenn.torch._training.freezing import eval_mode
from slicenn.torch._transformers.configs import nested

SAMPLE_TOKENS = 32


class Sample(NamedTuple):
    """A sample input, and what a model computed from it."""

    inputs: dict[str, Tensor]
    output: Tensor

    @classmethod
    def of(cls, model: PreTrainedModel, ids: Sequence[int] = ()) -> Sample | None:
        """None if the model needs other inputs than `sample_inputs` makes, or would change."""
        if any(hasattr(module, architectures.RESCALES_IN_FORWARD) for module in model.modules()):
            return None
        try:
            inputs = sample_inputs(model, ids)
            return None if inputs is None else cls(inputs, main_output(model, inputs))
        except Exception:  # each model rejects an input in its own way
            return None


@contextlib.contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """A block in which the model runs in eval mode, without gradients and without a lasting effect.

    A pass can change a model: on a short text, BigBird swaps its sparse attention for good. So the
    modules that have children get their attributes and children back, and configs their fields.
    """
    parents = [module for module in model.modules() if internals.own_children(module)]
    configs = [c for m in parents if isinstance(c := vars(m).get("config"), PretrainedConfig)]
    tables = [*map(vars, parents), *map(internals.own_children, parents)]
    tables += [vars(inner) for config in configs for _, inner in nested(config)]
    snapshots = [dict(table) for table in tables]
    try:
        with eval_mode(model.modules()), torch.no_grad(), torch.random.fork_rng([]):
            yield
    finally:
        for table, snapshot in zip(tables, snapshots, strict=True):
            table.update(snapshot)


def input_device(model: PreTrainedModel) -> torch.device:
    """Where to put the inputs. An offloaded model is on "meta", and its hooks move them."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def main_output(model: nn.Module, inputs: Mapping[str, Tensor]) -> Tensor:
    """A transformers model's logits, or else its first output, as floats on the CPU."""
    with inference(model):
        outputs = model(**inputs, return_dict=True)
    return outputs["logits" if "logits" in outputs else 0].float().cpu()


def within_rounding(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two outputs differ by no more than computing in `dtype` explains.

    Rounding errors add up over the layers, so half of the dtype's digits must agree. Each feature
    is judged on its own, or the logits of a few new tokens would vanish among the others.
    """
    if actual.shape != expected.shape or not torch.equal(actual.isfinite(), expected.isfinite()):
        return False
    actual, expected = (x.nan_to_num(0, 0, 0).reshape(-1, x.shape[-1]) for x in (actual, expected))
    error = (actual - expected).square().mean(0).sqrt()
    scale = expected.square().mean(0).sqrt().clamp(min=expected.square().mean().sqrt())
    return bool((error <= torch.finfo(dtype).eps ** 0.5 * scale).all())


def sample_inputs(model: PreTrainedModel, ids: Sequence[int] = ()) -> dict[str, Tensor] | None:
    """Seeded arguments for a forward pass on text, an image or a sound; None for any other model.

    A text has 32 tokens: ordinary ones, and then as many of `ids` as fit.
    """
    generator = torch.Generator().manual_seed(0)
    accepted = inspect.signature(model.forward).parameters
    vocab_size = getattr(model.config.get_text_config(), "vocab_size", None)
    inputs = {}
    if vocab_size:
        # The last ids of a vocabulary often stand for images, and need one beside them.
        ordinary = torch.randint(max(1, vocab_size // 2), (SAMPLE_TOKENS,), generator=generator)
        text = torch.tensor([[*ordinary.tolist(), *ids[:SAMPLE_TOKENS]][-SAMPLE_TOKENS:]])
        text = text[:, -(getattr(model.config, "max_position_embeddings", None) or 0) :]
        inputs = {name: text for name in ("input_ids", "decoder_input_ids") if name in accepted}
    needs_image = "pixel_values" in accepted and not model.can_generate()
    name = "pixel_values" if needs_image else model.main_input_name
    if shape := _signal_shape(name, model.config):
        inputs[name] = torch.randn(1, *shape, generator=generator)
    if model.main_input_name not in inputs:
        return None
    device = input_device(model)
    return {
        name: values.to(device, model.dtype if values.is_floating_point() else None)
        for name, values in inputs.items()
    }


def _signal_shape(name: str, config: PretrainedConfig) -> tuple[int, ...] | None:
    """The shape of one image or sound, for the argument of that name."""
    fields = {key: v for _, inner in nested(config) for key, v in vars(inner).items() if v}
    if name == "pixel_values":
        side = fields.get("image_size", 224)
        return fields.get("num_channels", 3), *([side] * 2 if isinstance(side, int) else side)
    if name == "input_features" and "num_mel_bins" in fields:
        return fields["num_mel_bins"], 2 * fields["max_source_positions"]
    return (4_000,) if name == "input_values" else None
