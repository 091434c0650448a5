"""The base model: what each parameter and buffer was when slicenn first changed the model.

`save_regions`, `unload` and `disabled` compare the model with this record, so nothing has to keep
track of what trained. A split weight is compared as `Weight.base_pieces` puts it together, with its
regions at their initial values, so splitting, growing and merging need not update the record.

Each module holds the records of its own tensors as plain data. They follow it through copies,
casts and wrappers, and it unpickles without slicenn.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from slicenn._core.elements import Block, Shape
from slicenn._core.model.measurer import Measurer
from slicenn._core.model.model_index import ModelIndex
from slicenn._core.model.weight import Leaf, Module, Values, W, Weight, dtype_name, leaves_of
from slicenn._core.partition import REST
from slicenn._migrations.core import had_changed, origins_of

_KEY = "_slicenn_records"  # a module's records, by the names of its tensors
# Set on a module once all that it held had a record. Its value is the working directory of then.
_RECORDED = "_slicenn_recorded"
_PACKED = "packed"
# The dtypes that a cast may round each dtype to. A cast is not a change.
_CASTS = {
    "float64": ("float32", "bfloat16", "float16"),
    "float32": ("bfloat16", "float16"),
    "bfloat16": ("float16",),
    "float16": ("bfloat16",),
}
_SMALL = 2**16  # buffers up to this size, such as running statistics, are copied at once


class BaseRecord(NamedTuple):
    """What one parameter or buffer of the base model was."""

    shape: Shape = ()
    # By the name of each dtype that it may be cast to. Empty until its values could be read.
    checksums: Mapping[str, int] = {}
    supplied: bool = True  # whether a fresh base model will have the same values
    copy: Values | None = None  # its values, if `unload` is to put them back
    loaded_with: tuple[str, ...] = ()  # the regions of the last file that overwrote it
    resized: bool = False  # whether `follow_resizing` has replaced its first shape
    verified: object = None  # its `Weight.stamp` when it was last found unchanged


def record_of(tensor: Weight) -> BaseRecord | None:
    """The record of a parameter or buffer, or None if it was no part of the recorded base."""
    for module, name, _ in tensor.owners:
        if (fields := vars(module).get(_KEY, {}).get(name)) is not None:
            return BaseRecord(**fields)
    return None


def is_recorded(model: Module) -> bool:
    return _RECORDED in vars(model)


def record(index: ModelIndex[W]) -> None:
    """Take the model as it is now for its base, unless it has one. Every verb begins with this.

    Parts of it that an earlier verb was given keep the base that they have.
    """
    if is_recorded(index.model):
        return
    _migrate_unsplit(index.measurer, index.tensors)
    earlier = _recorded_paths(index)
    fresh = [t for t in index.tensors if record_of(t) is None and not _is_beneath(t, earlier)]
    buffers = set(index.buffers)
    readable = [tensor for tensor in fresh if tensor.has_values and not tensor.is_sharded]
    if index.weights and not any(weight.has_values for weight in index.weights):
        readable = []  # a model on the meta device may have real buffers, yet to be loaded too
    records = measure(index.measurer, readable)
    for tensor in fresh:
        recorded = records.get(tensor, BaseRecord())._replace(supplied=not index.is_adapter(tensor))
        if tensor in buffers and tensor in records and tensor.size <= _SMALL:
            copy = index.measurer.copy(tensor.array(REST), to_host=False)
            recorded = recorded._replace(copy=copy)
        records[tensor] = recorded
    _store(records)
    directory = working_directory()
    for module in (index.model, *index.modules().values()):
        module.__dict__.setdefault(_RECORDED, directory)


def working_directory() -> str:
    """It is empty if the directory has been deleted."""
    with suppress(OSError):
        return os.getcwd()
    return ""


def directory_at_record(model: Module) -> str:
    """The working directory at the first verb, where a checkpoint's relative path likely starts."""
    directory = vars(model).get(_RECORDED)
    return directory if isinstance(directory, str) else ""


def forget(module: Module) -> None:
    """Drop the records of a module's own tensors, so that the next verb records a new base."""
    for key in (_KEY, _RECORDED):
        module.__dict__.pop(key, None)


def record_again(measurer: Measurer, tensors: Sequence[W]) -> None:
    """Take these tensors' present values for the base's. Every rank must call it."""
    records = measure(measurer, [tensor for tensor in tensors if tensor.has_values])
    _store({t: new._replace(supplied=_or_blank(t).supplied) for t, new in records.items()})


@contextmanager
def follow_resizing(index: ModelIndex[W], tensor: W) -> Iterator[None]:
    """A block in which slicenn resizes a tensor to fit a weight, as a load will do again.

    If the tensor had the base's values before, it has the base's values after.
    """
    before = _or_blank(tensor)
    was_base = before.checksums and not changed(index, [tensor])
    yield
    if was_base and tensor.has_values:
        (after,) = measure(index.measurer, [tensor]).values()
        copy = None if before.copy is None else index.measurer.copy(tensor.array(REST), False)
        _store({tensor: after._replace(supplied=before.supplied, copy=copy, resized=True)})


def was_resized(tensor: Weight) -> bool:
    """Whether a fresh base model has another shape for it."""
    return _or_blank(tensor).resized or shape_of(tensor) != tensor.base_shape


def record_migrated(measurer: Measurer, weight: W, has_changed: bool) -> None:
    """Record a weight from an old pickle, which knew only whether `rest` had changed."""
    record_again(measurer, [weight])
    if has_changed:
        mark_changed(weight)


def _migrate_unsplit(measurer: Measurer, tensors: Iterable[Weight]) -> None:
    """Record the unsplit parameters for which a pickle of 0.2 holds checksums of the old kind."""
    for tensor in tensors:
        if origins_of(tensor) is None or record_of(tensor) is not None or not tensor.has_values:
            continue
        if tensor.is_sharded:  # one rank alone cannot read it
            mark_unknown([tensor])
        else:
            record_migrated(measurer, tensor, had_changed(tensor, measurer.to_numpy))


def is_pending(tensor: Weight) -> bool:
    """Whether it belongs to the base, but had no values to record, as on the meta device."""
    recorded = record_of(tensor)
    return recorded is not None and not recorded.checksums


def before_training(index: ModelIndex[W], leaves: Iterable[Leaf[W]]) -> None:
    """Record the base, and see that it will show if these leaves train and are frozen again."""
    record(index)
    weights = [leaf.weight for leaf in leaves if leaf.name == REST]
    pending = [weight for weight in weights if is_pending(weight)]
    record_again(index.measurer, [weight for weight in pending if not weight.is_sharded])
    # One rank alone cannot read a sharded weight, so files will hold it in any case.
    mark_unknown(weight for weight in pending if weight.is_sharded)
    _update([weight for weight in weights if _or_blank(weight).verified], verified=None)


def mark_unknown(tensors: Iterable[Weight]) -> None:
    """Have files hold these tensors, since nothing can tell whether they are the base's."""
    _update(tensors, supplied=False)


def mark_changed(tensor: Weight) -> None:
    """Have a tensor count as changed from now on, where a comparison could no longer tell."""
    _update([tensor], checksums={_PACKED: 2**32}, supplied=False)


def hand_over(floats: ModelIndex[W], quantized: ModelIndex[W]) -> None:
    """Give the quantized copy of a layer the records of that layer."""
    lost = {tensor.path for tensor in changed(floats, floats.tensors)}
    quantized.model.__dict__[_KEY] = vars(floats.model).get(_KEY, {})
    for tensor in quantized.tensors:
        if tensor.packed and tensor.path in lost:
            mark_changed(tensor)


def comes_from_checkpoint(index: ModelIndex[W], tensor: W) -> bool:
    """Whether loading the base model again gives this tensor, as far as its record tells."""
    recorded = record_of(tensor)
    return not index.is_adapter(tensor) if recorded is None else recorded.supplied


def base_values(measurer: Measurer, tensor: Weight) -> Values:
    """A tensor without its growth, and with initial values in its regions. It may be no copy."""
    if tensor.split is None:
        return tensor.rest_floats()
    shape, pieces = tensor.base_shape, tensor.base_pieces()
    if len(pieces) == 1 and tuple(pieces[0][1].shape) == shape:
        return pieces[0][1]
    return measurer.assemble(shape, pieces)


def changed(index: ModelIndex[W], tensors: Iterable[W], quick: bool = False) -> list[W]:
    """Those of `tensors` that differ from their record, outside their regions.

    With `quick`, a frozen tensor is not read again while its stamp stays the same. A write through
    `.data` leaves the stamp as it is, so nothing that saves or discards values may ask for that.
    """
    tensors, records = list(tensors), {}
    _migrate_unsplit(index.measurer, tensors)
    for tensor in tensors:
        recorded = _or_blank(tensor)
        if recorded.checksums and tensor.has_rest:
            tensor.check_whole()
            trusted = quick and recorded.verified == tensor.stamp() and not _trains(index, tensor)
            if not trusted and tensor.has_values:
                records[tensor] = recorded
    if not records:
        return []
    # Packed values cannot be compared with the floats that they were made from, nor can they train.
    same = {t for t, recorded in records.items() if t.packed and _PACKED not in recorded.checksums}
    same |= matching(
        index, {t: r for t, r in records.items() if t.base_shape == r.shape and t not in same}
    )
    if quick:
        frozen = (tensor for tensor in same if not _trains(index, tensor))
        _store({tensor: records[tensor]._replace(verified=tensor.stamp()) for tensor in frozen})
    return [tensor for tensor in records if tensor not in same]


def matching(index: ModelIndex[W], records: Mapping[W, BaseRecord]) -> set[W]:
    """The tensors that have their record's values, up to a cast, as far as its shape reaches."""
    same = set[W]()
    for after_cast in (False, True):
        left = {tensor: record for tensor, record in records.items() if tensor not in same}
        same |= _matching(index.measurer, left, after_cast)
        verdicts = index.measurer.agree([tensor in same for tensor in records])
        same = {tensor for tensor, verdict in zip(records, verdicts, strict=True) if verdict}
    return same


def can_compare(tensor: Weight, checksums: Mapping[str, int]) -> bool:
    """Whether such checksums can tell if the tensor has changed outside its regions."""
    tensor.check_whole()
    if not (checksums and tensor.has_rest and (tensor.has_values or tensor.is_offloaded)):
        return False
    dtype = _PACKED if tensor.packed else dtype_name(tensor.dtype)
    return dtype in checksums or (dtype in _CASTS and _PACKED not in checksums)


def tensors_to_save(index: ModelIndex[W], tensors: Sequence[W]) -> list[W]:
    """Those of `tensors` that the recorded base lacks, or has other values for."""
    unequal, recorded = set(changed(index, tensors)), _recorded_paths(index)
    buffers = set(index.buffers)

    def differs(tensor: W) -> bool:
        record = record_of(tensor)
        if tensor in unequal or not comes_from_checkpoint(index, tensor):
            return True
        if (record is not None and record.checksums) or index.is_part_of_quantized(tensor):
            return False
        if (record is None and _is_beneath(tensor, recorded)) or tensor.split is not None:
            return True  # it was added to the model since
        # There is nothing to compare it with, and it may well have changed.
        is_statistic = tensor in buffers and tensor.has_values and tensor.size <= _SMALL
        return is_statistic or _trains(index, tensor)

    return [tensor for tensor in tensors if tensor.has_rest and differs(tensor)]


def keep_copies(index: ModelIndex[W], tensors: Sequence[W], regions: Iterable[str]) -> None:
    """Copy the base values of tensors that a file is about to overwrite, for `unload`."""
    uncopied = [t for t in tensors if t.has_rest and _or_blank(t).copy is None]
    lost, records = set(changed(index, uncopied)), {}
    for tensor in uncopied:
        if tensor not in lost:
            copy = index.measurer.copy(base_values(index.measurer, tensor), to_host=True)
            records[tensor] = (record_of(tensor) or BaseRecord(supplied=False))._replace(copy=copy)
    _store(records)
    _update([t for t in tensors if copy_of(t) is not None], loaded_with=tuple(regions))


def copy_of(tensor: Weight) -> Values | None:
    """The base's values for a tensor, if they were kept."""
    return _or_blank(tensor).copy


def shape_of(tensor: Weight) -> Shape:
    """A tensor's shape in the base model."""
    recorded = record_of(tensor)
    return tensor.base_shape if recorded is None or not recorded.checksums else recorded.shape


def drop_copies(tensors: Iterable[Weight]) -> None:
    _update([tensor for tensor in tensors if copy_of(tensor) is not None], copy=None)


def checksums_of(measurer: Measurer, values: Values) -> dict[str, int]:
    """The checksums for a record of these values."""
    results = _checksums(measurer, values)
    return dict(zip(results, map(int, measurer.fetch([*results.values()])), strict=True))


def _checksums(measurer: Measurer, values: Values) -> dict[str, Values]:
    dtype = dtype_name(values.dtype)
    casts = {cast: measurer.checksum(values, cast) for cast in _CASTS.get(dtype, ())}
    return {dtype: measurer.checksum(values), **casts}


def measure(measurer: Measurer, tensors: Sequence[W]) -> dict[W, BaseRecord]:
    """A record of each tensor's present values."""
    results: dict[W, dict[str, Values]] = {}
    for tensor in tensors:
        if tensor.packed:
            results[tensor] = {_PACKED: measurer.checksum(tensor.packed_bits())}
        elif tensor.has_rest:
            results[tensor] = _checksums(measurer, base_values(measurer, tensor))
    numbers = iter(measurer.fetch([result for row in results.values() for result in row.values()]))
    return {
        tensor: BaseRecord(tensor.base_shape, {dtype: int(next(numbers)) for dtype in dtypes})
        for tensor, dtypes in results.items()
    }


def _matching(measurer: Measurer, records: Mapping[W, BaseRecord], after_cast: bool) -> set[W]:
    """The tensors that have their recorded checksum.

    Without `after_cast`, each is compared in its present dtype. With it, each is compared in every
    other recorded dtype that holds it exactly, as it does once the model has been widened.
    """

    def floats(tensor: W) -> Values:
        values, shape = base_values(measurer, tensor), records[tensor].shape
        return values if tensor.base_shape == shape else values[Block.whole(shape).key()]

    results: dict[tuple[W, str], Values] = {}
    for tensor, record in records.items():
        present = _PACKED if tensor.packed else dtype_name(tensor.array(REST).dtype)
        if not after_cast and present in record.checksums:
            values = tensor.packed_bits() if tensor.packed else floats(tensor)
            results[tensor, present] = measurer.checksum(values)
        elif after_cast and present in _CASTS:
            values = floats(tensor)
            for dtype in _CASTS:
                if dtype != present and dtype in record.checksums:
                    results[tensor, dtype] = measurer.checksum(values, dtype, exact=True)
    numbers = zip(results, measurer.fetch([*results.values()]), strict=True)
    return {t for (t, dtype), number in numbers if records[t].checksums[dtype] == int(number)}


def _trains(index: ModelIndex[W], tensor: W) -> bool:
    """Whether an unsplit tensor, or a split one's `rest`, trains."""
    return index.trains(leaves_of(tensor)[0])


def _recorded_paths(index: ModelIndex[W]) -> set[str]:
    return {path for path, module in index.modules().items() if is_recorded(module)}


def _is_beneath(tensor: Weight, paths: set[str]) -> bool:
    parts = tensor.path.split(".")
    return any(".".join(parts[:depth]) in paths for depth in range(len(parts)))


def _or_blank(tensor: Weight) -> BaseRecord:
    return record_of(tensor) or BaseRecord()


def _update(tensors: Iterable[Weight], **fields: Any) -> None:
    _store({t: _or_blank(t)._replace(**fields) for t in tensors})


def _store(records: Mapping[W, BaseRecord]) -> None:
    """A module's dict of records is replaced, never edited, since shallow copies share it."""
    renewed = set[int]()
    for tensor, recorded in records.items():
        for module, name, _ in tensor.owners:
            if id(module) not in renewed:
                renewed.add(id(module))
                module.__dict__[_KEY] = dict(vars(module).get(_KEY, {}))
            module.__dict__[_KEY][name] = recorded._asdict()
