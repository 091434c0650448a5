"""A trained model's tensors as its stock class holds them, with regions and adapters merged."""

from __future__ import annotations

import copy
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from slicenn._core.errors import SliceError, about, listing
from slicenn.hf._model import adapters, settings
from slicenn.torch._compat.distributed import gathered
from slicenn.torch._module.weights import ModelIndex
from slicenn.torch._storage.assemble import dense
from slicenn.torch._transformers.configs import nested
from slicenn.torch._transformers.key_names import copy_conversions

if TYPE_CHECKING:
    from peft import PeftModel


class StockWeights:
    """Computes tensors only as they are read, so that memory never holds a second model.

    Attributes:
        model: The stock class, built from the trained model's config. It has no values.
        dtypes: The dtype that the trained model has for each path in the stock state dict.
    """

    def __init__(self, model: nn.Module, pretrained: PreTrainedModel, dtype: torch.dtype) -> None:
        self.model_dtype, self.export_dtype = settings.model_dtype(pretrained), dtype
        index = ModelIndex(pretrained)
        index.check_enabled()
        tensors = (tensor for tensor in index.tensors if not index.is_adapter(tensor))
        self._sources = {index.stock_path(path): t for t in tensors for path in t.paths}
        self.model = empty_model(settings.model_class(pretrained), pretrained.config)
        copy_conversions(pretrained, self.model)
        self._empty = self.model.state_dict(keep_vars=True)
        self.shapes = {path: tuple(tensor.shape) for path, tensor in self._empty.items()}
        actual = {path: tensor.shape for path, tensor in self._sources.items()}
        if odd := [p for p in actual | self.shapes if actual.get(p) != self.shapes.get(p)]:
            raise SliceError(
                f"a {type(self.model).__name__} that is built from the model's config has other "
                f"tensors at {listing(odd, 3)}, so from_pretrained() could not load the export. "
                "Use save(), or merge() and your own loading code."
            )
        self.dtypes = {
            p: self.model_dtype if t.packed else t.dtype for p, t in self._sources.items()
        }
        self._placeholders: dict[str, Tensor] = {}
        self._adapted: dict[str, tuple[str, nn.Module]] = {}  # by a tensor's path, PEFT's layer
        holder = adapters.adapter_holder(model)
        if holder is not None and not adapters.is_disabled(holder):
            self._load_adapters(holder)

    def read(self, paths: Iterable[str]) -> dict[str, Tensor]:
        """Those tensors, on the CPU. If the model is sharded, every rank must call this."""
        paths, merged = list(paths), dict[str, Tensor]()
        for prefix, layer in dict.fromkeys(self._adapted[p] for p in paths if p in self._adapted):
            merged |= self._merge(prefix, layer)
        return {path: merged[path] if path in merged else self._unadapted(path) for path in paths}

    def ties(self) -> dict[str, bool]:
        """Each path that the stock class ties to another, and whether they are equal."""
        first_paths, ties = dict[int, str](), {}
        prefix = f"{self.model.base_model_prefix}."  # a head is tied to the body, never the reverse
        for path in sorted(self._empty, key=lambda path: not path.startswith(prefix)):
            if (first := first_paths.setdefault(id(self._empty[path]), path)) != path:
                is_shared = self._sources[first] is self._sources[path]
                is_adapted = first in self._adapted or path in self._adapted
                ties[path] = (is_shared and not is_adapted) or torch.equal(
                    *self.read([first, path]).values()
                )
        return ties

    @torch.no_grad()
    def _unadapted(self, path: str) -> Tensor:
        """A weight that is neither split nor quantized shares its memory, if it is on the CPU."""
        weight, dtype = self._sources[path], self.dtypes[path]
        with about(path):
            weight.check_readable()
        parts = [gathered(part.detach()).cpu() for part in weight.floats]
        if dtype.is_floating_point:  # a region or an adapter may be more precise than its weight
            dtype = torch.promote_types(dtype, self.export_dtype)
        return parts[0].to(dtype) if weight.split is None else dense(weight.partition, parts, dtype)

    def _load_adapters(self, holder: PeftModel | PreTrainedModel) -> None:
        """Put the active adapters on the stock model, whose layers PEFT can merge them into."""
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils.other import AuxiliaryTrainingWrapper

        if any(config.is_prompt_learning for config in holder.peft_config.values()):
            raise SliceError("a learned prompt cannot be merged into weights. Use save().")
        # An expanded zero takes no memory. An adapter may write to the vectors, which are small.
        zeros = {
            path: torch.zeros(shape[-1:], dtype=self.dtypes[path]).expand(shape)
            for path, shape in self.shapes.items()
        }
        self.model.requires_grad_(False).load_state_dict(zeros, assign=True)
        self._placeholders = self.model.state_dict(keep_vars=True)
        active = {name: a for name, a in adapters.describe_adapters(holder).items() if a.active}
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they would speak of this copy, and of its ties
            adapters.save_adapters(holder, adapters.adapter_state(holder), Path(scratch))
            adapters.load_adapters(self.model, Path(scratch), active, self.shapes.keys())
        for prefix, layer in self.model.named_modules(remove_duplicate=False):
            if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper):
                inside = (path for path in self.shapes if path.startswith(f"{prefix}."))
                self._adapted |= {p: (prefix, layer) for p in inside if p not in self._adapted}

    def _merge(self, prefix: str, layer: Any) -> dict[str, Tensor]:
        """Merge a copy of one of PEFT's layers, in which real values replace the placeholders."""
        memo = {
            id(placeholder): nn.Parameter(self._unadapted(path).clone(), requires_grad=False)
            for path, placeholder in self._placeholders.items()
            if path.startswith(f"{prefix}.")
        }
        layer = copy.deepcopy(layer, memo)
        try:
            if hasattr(layer, "unload_and_optionally_merge_module"):
                layer = layer.unload_and_optionally_merge_module(True, False, None)
            else:
                layer.merge()
                layer = layer.get_base_layer()
        except NotImplementedError as error:
            raise SliceError(f"{prefix}: PEFT cannot merge its adapter. Use save().") from error
        return layer.state_dict(prefix=f"{prefix}.")


def empty_model(cls: type[PreTrainedModel], config: PretrainedConfig) -> PreTrainedModel:
    """A model of floats on the meta device, with a copy of `config`."""
    config = copy.deepcopy(config)
    for _, inner in nested(config):
        for field in ("quantization_config", "_pre_quantization_dtype"):
            vars(inner).pop(field, None)
        inner.dtype = torch.float32
    with torch.device("meta"), torch.random.fork_rng([]):
        return cls(config).eval()
