"""Whether an export gives the trained model's outputs, learned by running the model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from slicenn._core import architectures
from slicenn._core.errors import SliceError, listing
from slicenn._core.folders import hub
from slicenn._core.folders.config_diff import apply_diff, as_json
from slicenn._core.tokenizer.aliases import Json, Tokenizer
from slicenn.hf._model import settings
from slicenn.hf._model.running import Sample, inference, main_output, within_rounding
from slicenn.hf._model.tables import vocabulary_or_none
from slicenn.torch._compat.distributed import reshard
from slicenn.torch._compat.libraries import conv1d_class
from slicenn.torch._storage.state import splits
from slicenn.torch._surgery.weight_editor import Editor

_REMEDY = "Leave this layer out, or use save() or export_merged()."
# Their fused kernels take their layers' weights. A split weight turns those off, so no run tells.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def check_lora_applies(editor: Editor, layers: Mapping[str, nn.Module]) -> None:
    """Refuse the layers, given by path, whose output a LoRA would not reach or not reproduce.

    PEFT adds its product to the result of a layer's `forward`. That is skipped if the model reads
    `layer.weight` and makes the product itself, and wrong if `forward` is more than a linear map.
    """
    modules = editor.index.modules()
    split = {path: layer for path, layer in layers.items() if "weight" in splits(layer)}
    uses = {layer: set(splits(layer)["weight"].uses) for layer in split.values()}
    unclear = [layer for layer, kinds in uses.items() if kinds != {"forward"}]
    in_sample = _uses_in_a_sample(editor.index.model, unclear) if unclear else {}
    for path, layer in split.items():
        if in_sample.get(layer):
            is_bypassed = in_sample[layer] != {"forward"}
        else:  # a loss may have read the weight too, and a layer's own `forward` may
            is_read = "product" in uses[layer] or uses[layer] == {"other"}
            is_bypassed = is_read and not _overrides_forward(layer)
        if is_bypassed or isinstance(modules[path.rpartition(".")[0]], _FUSED):
            raise SliceError(
                f"{path}: the model reads its weight without calling it, so PEFT's LoRA would be "
                f"skipped. {_REMEDY}"
            )
        if _overrides_forward(layer) and not _is_linear_map(editor, layer):
            raise SliceError(
                f"{path}: a {type(layer).__name__} computes more than a linear map, so PEFT's LoRA "
                f"would give another result. {_REMEDY}"
            )


def _uses_in_a_sample(model: nn.Module, layers: list[nn.Module]) -> dict[nn.Module, set[str]]:
    """How one pass uses the layers' weights. What a layer itself does counts as "forward"."""
    marks = {layer: splits(layer)["weight"].uses for layer in layers}
    earlier, seen = {layer: set(marks[layer]) for layer in layers}, dict[nn.Module, set[str]]()

    def take_marks(layer: nn.Module, *_: object, is_own: bool = False) -> None:
        seen.setdefault(layer, set()).update({"forward"} if is_own else marks[layer])
        marks[layer].clear()

    with contextlib.ExitStack() as undo:
        undo.callback(reshard, model.modules())
        for layer in layers:
            marks[layer].clear()
            undo.callback(marks[layer].update, earlier[layer])
            undo.callback(take_marks, layer)
            undo.enter_context(layer.register_forward_pre_hook(take_marks))
            undo.enter_context(
                layer.register_forward_hook(functools.partial(take_marks, is_own=True))
            )
        _run_sample(model)
    return seen


def _run_sample(model: nn.Module) -> None:
    """Outside transformers, the sample is what the first layer takes. The model may reject it."""
    if (pretrained := settings.pretrained_model(model)) is not None:
        Sample.of(pretrained)
        return
    with contextlib.suppress(Exception), inference(model):
        first = next(m for m in model.modules() if isinstance(m, nn.Linear | nn.Embedding))
        is_lookup = isinstance(first, nn.Embedding)
        vectors = first.weight.new_zeros(1, 2, first.weight.shape[1])
        model(vectors[..., 0].long() if is_lookup else vectors)


def _overrides_forward(layer: nn.Module) -> bool:
    stock = ("torch.", "slicenn.", "bitsandbytes.")
    classes = (cls for cls in type(layer).__mro__ if not cls.__module__.startswith(stock))
    return any("forward" in vars(cls) for cls in classes) and not conv1d_class(type(layer))


@torch.no_grad()
def _is_linear_map(editor: Editor, layer: nn.Module) -> bool:
    weight, bias = editor.index.at(layer, "weight"), editor.index.at(layer, "bias")
    if weight is None or weight.packed:
        return True
    values = editor.values(weight)
    x = torch.randn(1, 4, values.shape[1], generator=torch.Generator().manual_seed(0)).to(values)
    expected = F.linear(x, values, None if bias is None else editor.values(bias)).float()
    try:
        actual = layer(x)
    except (TypeError, RuntimeError):  # it takes other arguments
        return False
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    return bool((actual - expected).norm() <= 4 * torch.finfo(values.dtype).eps * expected.norm())


def check_config_unchanged(model: PreTrainedModel, changes: Json) -> None:
    """Refuse changes to the config that change the base's outputs. An adapter holds no config."""
    changes, names = _architecture_changes(changes)
    base = settings.checkpoint_of(model)
    if not names or base.folder is None:
        return
    is_harmless = not any(map(architectures.shows_only_in_long_texts, names))
    with contextlib.suppress(Exception):  # the changed config may not fit the base at all
        stock = type(model.config).from_pretrained(base.folder)
        changed = type(stock).from_dict(apply_diff(as_json(stock.to_dict()), changes))
        outputs = []
        for config in (stock, changed) if is_harmless else ():
            with torch.random.fork_rng([]):
                torch.manual_seed(0)  # for what the base lacks, such as a new head
                opened = settings.model_class(model).from_pretrained(
                    base.folder, config=config, variant=base.variant, dtype="auto"
                )
            outputs.append(Sample.of(opened).output)  # type: ignore[union-attr]
        if is_harmless and torch.equal(*outputs):
            return
    raise SliceError(
        f"the config differs from the base's in {listing(names, 3)}, and an adapter holds no "
        "config. Use save(), or export_merged()."
    )


def _architecture_changes(changes: Json) -> tuple[Json, list[str]]:
    """The changes that the user of an adapter does not expect to pass, and their fields' names."""
    kept, names = {}, []
    for name, value in changes.items():
        if name.endswith("_config") and isinstance(value, dict):
            kept[name], inner = _architecture_changes(value)
            names += inner
        elif not architectures.is_set_by_caller(name):
            kept[name] = value
            names.append(name)
    return kept, names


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
