"""An export's safetensors files, which have the checkpoint's tensor names and shards."""

from __future__ import annotations

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

from slicenn._core.errors import SliceError
from slicenn._core.folders.checkpoint import Checkpoint
from slicenn.hf._export.config_files import Storage
from slicenn.hf._export.stock_weights import StockWeights
from slicenn.torch._transformers.key_names import to_checkpoint_names

# The start of a path: its numbered block, or else the parent of its layer.
_BLOCK = re.compile(r".*?\.\d+\.|.*\.(?=\w+\.\w+$)|")
_NUMBER = re.compile(r"\.\d+\.")
_DTYPE_NAMES = {dtype: name for name, dtype in str_to_torch_dtype.items()}


class StoredWeights:
    """The tensors in a checkpoint's files, without their values, and the file that holds each."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tensors, self.files = dict[str, Tensor](), dict[str, Path]()
        for file in _files_of(checkpoint):
            tensors = _meta_tensors(file)
            self.tensors |= tensors
            self.files |= dict.fromkeys(tensors, file)
        floats = [t for t in self.tensors.values() if t.is_floating_point() and t.itemsize > 1]
        self.dtype = max(floats, key=torch.numel).dtype if floats else None


class WeightFiles:
    """The plan of the files: the model's tensors, and the checkpoint's that it did not load."""

    def __init__(self, weights: StockWeights, stored: StoredWeights, says_untied: bool) -> None:
        """`says_untied` is whether the checkpoint's config already turns off the head's tie."""
        self._weights, self._stored = weights, stored
        model, ties = weights.model, weights.ties()
        prefix, is_untied = f"{model.base_model_prefix}.", not all(ties.values())
        # A loader fills a tied tensor by itself, so that is stored only if it was. But a config
        # that now turns off the head's tie turns off all the others too.
        tied = [path for path in ties if ties[path] and (says_untied or not is_untied)]
        bare_keys = {key.removeprefix(prefix) for key in stored.tensors}
        omitted = {p for p in tied if min(self._empty([p])).removeprefix(prefix) not in bare_keys}
        self._blocks = _by_block(path for path in weights.shapes if path not in omitted)
        tensors = {key: t for block in self._blocks for key, t in self._empty(block).items()}
        self._keys, self._stored_keys = _match_keys(tensors, stored.tensors, prefix)

        exported = {self._keys[key]: tensor for key, tensor in tensors.items()}
        originals = {key: stored.tensors[old] for key, old in self._stored_keys.items()}
        unloaded = _unloaded(originals, exported)
        self._carried = _still_fitting(unloaded, originals, exported)
        exported |= {key: originals[key] for key in self._carried}
        self._tensors = {k: t.to(self._dtype(t, originals.get(k))) for k, t in exported.items()}

        # A model without a head leaves the checkpoint's class as it is, if that head comes along.
        is_complete = len(self._carried) == len(unloaded) and originals.keys() >= exported.keys()
        architecture = None if model.base_model is model and is_complete else type(model).__name__
        self.storage = Storage(weights.export_dtype, architecture, is_untied)

    def values(self) -> Iterator[tuple[str, Tensor]]:
        """Compute the model's tensors, a block at a time. Every rank must iterate over this."""
        for block in self._blocks:
            tensors = to_checkpoint_names(self._weights.model, self._weights.read(block))
            while tensors:
                key, tensor = tensors.popitem()
                yield self._keys[key], tensor

    def write(self, folder: Path, values: Iterable[tuple[str, Tensor]]) -> None:
        """Write each tensor as it comes. `save_file` would need a whole shard in memory."""
        places = self._write_headers(folder)
        for key, tensor in itertools.chain(values, self._carried_values()):
            file, offset = places[key]
            cast = tensor.to(self._tensors[key].dtype)
            if cast.dtype == torch.float16 and (cast.isinf() & tensor.isfinite()).any():
                raise SliceError(f"{key}: it overflows float16. Export in bfloat16 or float32.")
            with file.open("r+b") as stream:
                stream.seek(offset)
                stream.write(cast.contiguous().view(-1).view(torch.uint8).numpy().data)

    def _write_headers(self, folder: Path) -> dict[str, tuple[Path, int]]:
        """Start the shards and write their index. Returns each tensor's file and offset."""
        sources = {key: self._stored.files[old] for key, old in self._stored_keys.items()}
        last, shards = max(sources.values(), default=folder), defaultdict(list)
        for key in sorted(self._tensors, key=lambda key: (-self._tensors[key].itemsize, key)):
            shards[sources.get(key, last)].append(key)  # the widest come first, to stay aligned
        places = dict[str, tuple[Path, int]]()
        for number, (_, keys) in enumerate(sorted(shards.items()), 1):
            part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
            file, entries, end = folder / f"model{part}.safetensors", dict[str, dict](), 0
            for key in keys:
                tensor, offsets = self._tensors[key], [end, end := end + self._tensors[key].nbytes]
                dtype = _DTYPE_NAMES[tensor.dtype]
                entries[key] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
            header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
            header += b" " * (-len(header) % 8)
            start = file.write_bytes(len(header).to_bytes(8, "little") + header)
            places |= {key: (file, start + entries[key]["data_offsets"][0]) for key in keys}
        if len(shards) > 1:
            index = {
                "metadata": {"total_size": sum(t.nbytes for t in self._tensors.values())},
                "weight_map": {key: file.name for key, (file, _) in sorted(places.items())},
            }
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        return places

    def _carried_values(self) -> Iterator[tuple[str, Tensor]]:
        keys = {self._stored_keys[key]: key for key in self._carried}
        for file in sorted({self._stored.files[key] for key in keys}):
            yield from ((keys[k], t) for k, t in load_state_dict(str(file)).items() if k in keys)

    def _empty(self, paths: Iterable[str]) -> dict[str, Tensor]:
        """Those tensors without values, under the checkpoint's names."""
        shapes, dtypes = self._weights.shapes, self._weights.dtypes
        empty = {p: torch.empty(shapes[p], dtype=dtypes[p], device="meta") for p in paths}
        return to_checkpoint_names(self._weights.model, empty)

    def _dtype(self, tensor: Tensor, original: Tensor | None) -> torch.dtype:
        """The export's, unless the model or the checkpoint kept the tensor wider than the rest."""
        if not tensor.is_floating_point():
            return tensor.dtype
        dtype = self._weights.export_dtype
        if tensor is not original and tensor.itemsize > self._weights.model_dtype.itemsize:
            dtype = torch.promote_types(dtype, tensor.dtype)
        if original is not None and original.itemsize > (self._stored.dtype or dtype).itemsize:
            dtype = torch.promote_types(dtype, original.dtype)
        return dtype


def _match_keys(
    keys: Collection[str], stored: Collection[str], prefix: str
) -> tuple[dict[str, str], dict[str, str]]:
    """Each of the model's keys as it is exported, and the checkpoint's keys by theirs there.

    A model with a head has `prefix` on its body's keys, and one without has none.
    """
    same, bare = {k: k for k in keys}, {k: k.removeprefix(prefix) for k in keys}
    spellings = [same, {k: prefix + k for k in keys}, bare]
    best = max(spellings, key=lambda spelling: len({*spelling.values()}.intersection(stored)))
    if best is bare and not all(key.startswith(prefix) for key in keys):  # it has gained a head
        return same, {prefix + key: key for key in stored}
    return best, {key: key for key in stored}


def _unloaded(originals: Mapping[str, Tensor], exported: Mapping[str, Tensor]) -> list[str]:
    """The checkpoint's keys in modules that the model lacks.

    Another key in a module that it has is an older name of a tensor, or a quantizer's scale.
    """
    if 2 * len(originals.keys() & exported.keys()) <= len(exported):
        return []  # the names do not correspond, so any key might be a stale copy
    modules = {key[: dot.start()] for key in exported for dot in re.finditer(r"\.|$", key)}
    others = (key for key in originals if key not in exported)
    return [key for key in others if key.rpartition(".")[0] not in modules]


def _still_fitting(
    unloaded: Collection[str], originals: Mapping[str, Tensor], exported: Mapping[str, Tensor]
) -> list[str]:
    """Leave out what has an axis that was resized, is quantized, or is a block that was removed."""
    shared = (key for key in exported if key in originals and originals[key].itemsize > 1)
    pairs = ((originals[key].shape, exported[key].shape) for key in shared)
    resized = {old for shapes in pairs for old, new in zip(*shapes, strict=False) if old != new}
    kinds = {_NUMBER.sub(".", key) for key in exported}
    blocks = [b for b in _by_block(unloaded) if not kinds >= {_NUMBER.sub(".", k) for k in b}]
    floats = (block for block in blocks if all(originals[key].itemsize > 1 for key in block))
    return [key for block in floats for key in block if resized.isdisjoint(originals[key].shape)]


def _by_block(paths: Iterable[str]) -> list[list[str]]:
    """Group the paths. A checkpoint may hold several tensors of one block as one."""
    blocks = defaultdict(list)
    for path in paths:
        blocks[_BLOCK.findall(path)[0]].append(path)
    return list(blocks.values())


def _meta_tensors(file: Path) -> dict[str, Tensor]:
    if file.suffix != ".safetensors":
        return load_state_dict(str(file), map_location="meta")
    tensors = {}
    with safe_open(file, "np") as opened:  # "pt" would reserve memory for the whole file
        for key in opened.keys():  # noqa: SIM118
            entry = opened.get_slice(key)
            dtype = str_to_torch_dtype.get(entry.get_dtype(), torch.uint8)
            tensors[key] = torch.empty(entry.get_shape(), dtype=dtype, device="meta")
    return tensors


def _files_of(checkpoint: Checkpoint) -> list[Path]:
    """The files that `from_pretrained` reads, if they are on this disk."""
    folder, variant = checkpoint.folder, f".{checkpoint.variant}" if checkpoint.variant else ""
    if folder is None:
        return []
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
        if (file := folder / f"{stem}{variant}.{suffix}").is_file():
            return [file]
        if (index := folder / f"{stem}.{suffix}.index{variant}.json").is_file():
            names = json.loads(index.read_bytes())["weight_map"].values()
            return [folder / name for name in sorted(set(names)) if (folder / name).is_file()]
    return []
