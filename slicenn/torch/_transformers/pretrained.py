"""A transformers model's checkpoint: where it is, and what loading it again would give.

transformers renames, ties, casts and fuses tensors as it loads them, so the files alone do not
tell. The checkpoint goes through `from_pretrained` again, and only checksums of it are kept.
"""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from unittest import mock
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from slicenn._core.elements import Block, Shape
from slicenn._core.folders import checkpoint, config_diff
from slicenn._core.folders.checkpoint import Checkpoint
from slicenn._core.folders.hub import first_line
from slicenn._core.model import base
from slicenn._core.model.difference import Stock, StockTensor, paired
from slicenn._core.model.model_index import ModelIndex
from slicenn._core.model.weight import W, Weight
from slicenn._core.selector import join
from slicenn._core.tokenizer.aliases import Json
from slicenn.torch._compat.distributed import on_first_rank
from slicenn.torch._compat.libraries import ancestor
from slicenn.torch._storage.measuring import Measurer
from slicenn.torch._transformers.configs import nested

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

_SEED = 0x51_1CE  # not the user's, so that what is drawn at random does not match by chance


class _Loaded(NamedTuple):
    """What loading a checkpoint gave."""

    name: str | None
    conditions: str | None  # the files, dtype and config for which it holds
    tensors: Stock
    vocab_size: int | None


# By model, and by whether it has checksums.
_last_loaded: WeakKeyDictionary[nn.Module, dict[bool, _Loaded]] = WeakKeyDictionary()


def model_class(model: PreTrainedModel) -> type[PreTrainedModel]:
    """The class that the model was built as. FSDP2 and splitting swap it for a subclass."""
    unsplit = (cls for cls in type(model).__mro__ if "_slicenn_made" not in vars(cls))
    unsharded = (cls for cls in unsplit if not cls.__module__.startswith("torch."))
    return next(cls for cls in unsharded if ancestor(cls, "transformers", "PreTrainedModel"))


def float_dtype(weights: Iterable[Weight]) -> torch.dtype:
    """The dtype of the first float weight. `model.dtype` may be that of a region stored in fp32."""
    dtypes = (weight.dtype for weight in weights if not weight.packed)
    return next((dtype for dtype in dtypes if dtype.is_floating_point), torch.get_default_dtype())


def checkpoint_of(model: PreTrainedModel, **where: Any) -> Checkpoint:
    """Where a model was loaded from. `where` are options of `from_pretrained` that say so."""
    if not checkpoint.is_remembered(model) and not where.get("revision"):
        where["revision"] = getattr(model.config, "_commit_hash", None)  # transformers 4 keeps it
    return checkpoint.identify(model, model.name_or_path, model.config.model_type, **where)


def forget_checkpoint(model: PreTrainedModel) -> None:
    """Make a model look as one that was built in memory."""
    model.name_or_path = model.config.name_or_path = ""
    if hasattr(model.config, "_commit_hash"):
        model.config._commit_hash = None


def changed_config(config: PretrainedConfig, changes: Json) -> PretrainedConfig:
    fields = config_diff.apply_diff(config_diff.as_json(config.to_dict()), changes)
    return type(config).from_dict(fields)


def config_to_build(
    stock: PretrainedConfig, changes: Json, shapes: Iterable[tuple[Shape, Shape]]
) -> PretrainedConfig:
    """The base's config with a folder's changes. `shapes` are as for `before_growth`."""
    wanted = config_diff.before_growth(changes, _vocab_size(stock), shapes)
    return changed_config(stock, wanted) if wanted else stock


def read_checkpoint(
    index: ModelIndex[W], path: str, with_values: bool = True
) -> tuple[dict[W, StockTensor | None], int | None, str | None]:
    """What `hf.load` would start from, for the transformers model at that path.

    The files are read once, and again only if they or the model's config have changed. If the model
    is sharded, every rank must call this, and the first one reads.

    Returns:
        What the checkpoint gives each of that model's tensors, the size of its vocabulary, and
        the cause if it cannot be opened.
    """
    model, start = index.modules()[path], path and f"{path}."
    by_path = {index.stock_path(p): t for t in index.tensors for p in t.paths}
    inside = {p.removeprefix(start): t for p, t in by_path.items() if p.startswith(start)}
    loaded, failure = on_first_rank(model, lambda: _load_once(model, inside, with_values))
    tensors = set(inside.values())
    if getattr(model, "hf_quantizer", None) is not None:
        # A quantizer gives its layers tensors that the float model has no place for.
        layers = {p.rpartition(".")[0] for p in loaded.tensors}
        added = inside.keys() - loaded.tensors.keys()
        tensors -= {inside[p] for p in added if p.rpartition(".")[0] in layers}
    pairs = paired(index, {join(path, p): given for p, given in loaded.tensors.items()})
    pairs = {tensor: given for tensor, given in pairs.items() if given or tensor in tensors}
    return pairs, loaded.vocab_size, failure


def drawn_at_random(index: ModelIndex[W]) -> set[W]:
    """The weights of any transformers models in it that their checkpoints lack."""
    drawn, seen = set[W](), set[nn.Module]()
    for path, model in index.modules().items():
        if model in seen or not ancestor(type(model), "transformers", "PreTrainedModel"):
            continue
        seen.update(model.modules())
        if model.name_or_path:
            pairs, _, failure = read_checkpoint(index, path, with_values=False)
            missing = [t for t, given in pairs.items() if not (given and given.is_loaded)]
            if failure is not None:  # then guess by the layers that a checkpoint often lacks
                layers = _task_layers(model)
                missing = [t for t in missing if all(o.module in layers for o in t.owners)]
            drawn.update(missing)
    return {weight for weight in index.weights if weight in drawn and weight.has_rest}


def _task_layers(model: PreTrainedModel) -> set[nn.Module]:
    """A task's head, and a pooler."""
    parts = [model.base_model, model.get_output_embeddings()]
    shared = {layer for part in parts if isinstance(part, nn.Module) for layer in part.modules()}
    layers = model.named_modules()
    return {layer for path, layer in layers if layer not in shared or "pooler" in path.split(".")}


def _load_once(
    model: PreTrainedModel, weights: Mapping[str, Weight], with_values: bool
) -> tuple[_Loaded, str | None]:
    source, known = checkpoint_of(model), _last_loaded.setdefault(model, {})
    try:
        if source.folder is None:
            raise FileNotFoundError("its files are not on this disk")
        config = _config_to_compare(model, source.folder, weights.values())
        files = [(f.name, f.stat().st_mtime_ns) for f in sorted(source.folder.glob("*model*"))]
        dtype = float_dtype(weights.values())
        conditions = repr((source, files, dtype, config.to_dict()))
        if with_values not in known or known[with_values].conditions != conditions:
            tensors = _load_and_measure(model, source, config, weights, dtype, with_values)
            known[with_values] = _Loaded(source.name, conditions, tensors, _vocab_size(config))
            checkpoint.remember(model, source)
    except Exception as error:  # safetensors', json's and the model's own share no class
        if with_values not in known or known[with_values].name != source.name:
            return _Loaded(source.name, None, {}, None), first_line(error)
    return known[with_values], None  # it holds even if the files have gone since


def _vocab_size(config: PretrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "vocab_size", None)


def _config_to_compare(
    model: PreTrainedModel, folder: Path, weights: Iterable[Weight]
) -> PretrainedConfig:
    stock = type(model.config).from_pretrained(folder)
    changes = config_diff.diff_config(stock.to_dict(), model.config.to_dict())
    config = config_to_build(stock, changes, [(base.shape_of(w), w.shape) for w in weights])
    if getattr(model.config, "quantization_config", None) is not None:
        # Packed weights are not compared, and their quantizer may need an accelerator.
        for _, part in nested(config):
            vars(part).pop("quantization_config", None)
    return config


def _load_and_measure(
    model: PreTrainedModel,
    source: Checkpoint,
    config: PretrainedConfig,
    weights: Mapping[str, Weight],
    dtype: torch.dtype,
    with_values: bool,
) -> dict[str, StockTensor]:
    measurer, measured = Measurer(), dict[Tensor, StockTensor]()
    live_shapes = {weight.base_shape for weight in weights.values()}

    def measure(values: Tensor, live_shape: Shape) -> StockTensor:
        shape = tuple(values.shape)
        if not with_values or values.is_meta or type(values.data) is not Tensor:
            return StockTensor(shape, True)
        shared = tuple(map(min, shape, live_shape)) if len(shape) == len(live_shape) else shape
        checksums = base.checksums_of(measurer, values.detach()[Block.whole(shared).key()])
        return StockTensor(shape, True, shared, checksums)

    def replace(parameter: nn.Parameter) -> nn.Parameter | None:
        shape = tuple(parameter.shape)
        if shape not in live_shapes and _vocab_size(config) in shape:
            return None  # a table that was resized is measured below, where its path is known
        empty = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
        vars(empty).update(vars(parameter))
        measured[empty] = measure(parameter, shape)
        return empty

    with _loading_aside(), _replacing_parameters(replace):
        stock, report = model_class(model).from_pretrained(
            source.folder,
            config=config,
            variant=source.variant,
            dtype=dtype if with_values else "auto",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            trust_remote_code=False,
            use_kernels=False,
        )
    tensors = {p: t for p, t in stock.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
    not_loaded = mismatched_paths(report).union(report["missing_keys"])
    random = {tensors[p] for p in not_loaded if isinstance(tensors.get(p), nn.Parameter)}
    for path, values in tensors.items():
        if values in random:
            measured[values] = StockTensor(tuple(values.shape), False)
        elif values not in measured and path in weights:
            measured[values] = measure(values, weights[path].base_shape)
    return {path: measured[values] for path, values in tensors.items() if values in measured}


def mismatched_paths(report: Mapping[str, Any]) -> set[str]:
    """The tensors that the checkpoint has another shape for, by the report of `from_pretrained`."""
    return {key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]}


@contextlib.contextmanager
def _replacing_parameters(replace: Callable[[nn.Parameter], nn.Parameter | None]) -> Iterator[None]:
    """Have `replace` swap each parameter with values that this thread gives to any module.

    One that its module made frozen stays. It may be computed next, as sinusoidal positions are.
    """
    thread = threading.current_thread()

    def hook(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        is_plain = type(parameter) is nn.Parameter and not parameter.is_meta
        is_plain &= getattr(getattr(module, name, None), "requires_grad", True)
        return replace(parameter) if is_plain and threading.current_thread() is thread else None

    with nn.modules.module.register_module_parameter_registration_hook(hook):  # type: ignore[arg-type]
        yield


@contextlib.contextmanager
def _loading_aside() -> Iterator[None]:
    """Have `from_pretrained` load one tensor at a time, on the CPU, and leave no trace."""
    from transformers.integrations import deepspeed
    from transformers.utils import logging

    with contextlib.ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        stack.enter_context(mock.patch.object(logging, "_tqdm_active", False))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # the user has had them once
        stack.enter_context(mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
        # Under ZeRO-3 it would partition the model, and wait for the other ranks.
        stack.enter_context(mock.patch.object(deepspeed, "_hf_deepspeed_config_weak_ref", None))
        with torch.random.fork_rng([]), torch.device("cpu"), torch.inference_mode(False):
            torch.default_generator.manual_seed(_SEED)
            yield
