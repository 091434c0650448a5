"""Updating a model's config when its weights change shape.

The field that holds a size is found by trial. A model is built on the meta device with that field
changed, and must match more of the real shapes than before, and no fewer anywhere.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from slicenn._core.architectures import is_token_id_field, is_vocab_size_field
from slicenn._core.elements import Shape
from slicenn._core.errors import listing, warn
from slicenn._core.selector import join
from slicenn.torch._module.weights import ModelIndex, Weight, modules, modules_above, set_resized
from slicenn.torch._transformers.configs import Config, Field, Sizes, config_of

_OFFSET = 2  # a table may have this many more rows than its field says, as BART's of positions
_TAIL = 1024  # and a table of tokens this many, as CPM-Ant's with its prompts
_Mismatches = dict[tuple[str, int], tuple[int, int]]  # path and axis, to described and real size


def follow(model: nn.Module, before: Mapping[Weight, Shape]) -> None:
    """Update the outermost config above each weight whose shape differs from `before`."""
    by_model: dict[nn.Module, tuple[Config, list[Weight]]] = {}
    for weight in (weight for weight, shape in before.items() if weight.shape != shape):
        configs = map(config_of, modules_above(model, weight.owners[0].module_path))
        if config := next(filter(None, configs), None):
            by_model.setdefault(config.model, (config, []))[1].append(weight)
    for config, weights in by_model.values():
        if left := _update_config(config, weights):
            warn(
                f"{listing(left, 3)}: no field of the {config.cls.__name__}'s config gives this "
                "shape alone, so from_pretrained() will not load a saved copy. Grow the other "
                "weights of that size too, or set the config yourself."
            )


def _update_config(config: Config, weights: Sequence[Weight]) -> list[str]:
    """Set the fields that fit the new shapes. Returns the paths that still do not match."""
    index = ModelIndex(config.model)
    shapes = {path: weight.shape for weight in index.weights for path in weight.paths}
    indexed = (index.at(*weight.owners[0][:2]) for weight in weights)
    paths = {path for weight in indexed if weight is not None for path in weight.paths}
    stock = best = config.empty_model({})
    if stock is None or best is None:
        return sorted(paths)
    remaining, chosen, fields = _mismatches(stock, shapes), dict[Field, int](), config.sizes()
    # Sizes of vocabularies come again, since one may have gone along with another wrongly.
    for field in [*fields, *(field for field in fields if is_vocab_size_field(field[-1]))]:
        for changes in _candidate_changes({**fields, **chosen}, field, set(remaining.values())):
            trial = config.empty_model(chosen | changes)
            if trial is not None and (left := _mismatches(trial, shapes)).keys() < remaining.keys():
                best, remaining, chosen = trial, left, chosen | changes
                break
    config.set(chosen)
    unmatched = sorted(paths & {path for path, _ in remaining})
    return unmatched + _update_modules(config.model, stock, best)


def _candidate_changes(
    fields: Sizes, field: Field, mismatches: set[tuple[int, int]]
) -> Iterator[dict[Field, int]]:
    """Changes to `field` that might mend one of the size mismatches, the likeliest first."""
    value, is_vocabulary = fields[field], is_vocab_size_field(field[-1])
    for old, new in sorted(mismatches):
        if not 0 <= old - value <= (_TAIL if is_vocabulary else _OFFSET):
            continue
        if is_vocabulary:
            # A config may repeat the size where no shape follows it, as for its loss. And the ids
            # of a model's own rows, after its last token, move down when tokens go.
            yield {
                other: size + new - old
                for other, size in fields.items()
                if (size == value and is_vocab_size_field(other[-1]))
                or (new < old and value <= size < old and is_token_id_field(other[-1]))
            }
        yield {field: value + new - old}


def _mismatches(empty: nn.Module, shapes: Mapping[str, Shape]) -> _Mismatches:
    """Each axis along which the config's empty model differs from the real shapes."""
    return {
        (path, axis): (described, real)
        for path, parameter in empty.named_parameters(remove_duplicate=False)
        for axis, (described, real) in enumerate(zip(parameter.shape, shapes.get(path, ())))  # noqa: B905
        if described != real and parameter.numel()
    }


def _update_modules(model: nn.Module, old: nn.Module, new: nn.Module) -> list[str]:
    """Apply to `model` the sizes and buffers that differ between two empty models.

    Returns the paths of the buffers that could not be resized.
    """
    before, after, left = dict(modules(old)), dict(modules(new)), []
    for path, module in modules(model):
        if path not in before or path not in after:
            continue
        for name, value in vars(after[path]).items():
            was = vars(before[path]).get(name)
            if type(value) is int and value != was and vars(module).get(name) == was:
                setattr(module, name, value)
        # A parameter with no elements, as half of MobileBERT's head may be, follows like a buffer.
        empty = [(name, p) for name, p in module.named_parameters(recurse=False) if not p.numel()]
        for name, buffer in [*module.named_buffers(recurse=False), *empty]:
            shapes = [getattr(getattr(m[path], name, None), "shape", None) for m in (before, after)]
            if shapes[0] == buffer.shape != shapes[1] and shapes[1] is not None:
                if (resized := _resized(buffer, shapes[1])) is None:
                    left.append(join(path, name))
                elif isinstance(buffer, nn.Parameter):
                    set_resized(module, name, nn.Parameter(resized, buffer.requires_grad))
                else:
                    set_resized(module, name, resized)
    return left


def _resized(buffer: Tensor, shape: Shape) -> Tensor | None:
    """The buffer truncated, or extended if it is constant or a range. Otherwise None."""
    if all(new <= old for new, old in zip(shape, buffer.shape, strict=True)):
        return buffer[tuple(map(slice, shape))].clone()
    flat = buffer.flatten()
    if buffer.is_meta or not len(flat) or bool((flat == flat[0]).all()):
        return buffer.new_zeros(shape) + flat[:1].sum().to(buffer.dtype)
    if len(flat) == buffer.shape[-1] and bool((flat.diff() == 1).all()):
        return (torch.arange(shape[-1]).to(buffer) + flat[0]).expand(shape).clone()
    return None
