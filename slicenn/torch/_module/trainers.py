"""What a split model checks when a `Trainer` takes its first step with it.

The stock trainers know nothing of regions, and some of their settings would go wrong in silence.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from slicenn._core.elements import Block, as_indices
from slicenn._core.errors import SliceError
from slicenn._core.model.weights import dtype_name
from slicenn._core.partition import REST
from slicenn._core.selector import join
from slicenn.torch._compat import callers, trainers
from slicenn.torch._compat.distributed import flattened_by, gathered, is_sharded, reshard
from slicenn.torch._compat.libraries import WRAPPED_NAMES
from slicenn.torch._module import flattened
from slicenn.torch._module.installing import splits
from slicenn.torch._storage.state import SplitState

_REMEDY = "Make the trainer from slicenn.hf.with_regions({})"

# By owner, the attribute and name of each region that a verb has frozen.
_frozen: weakref.WeakKeyDictionary[nn.Module, set[tuple[str, str]]] = weakref.WeakKeyDictionary()
# By trainer, the state of the run that was checked. Each run has a new one.
_checked: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


class _Part(NamedTuple):
    """One leaf, under one owner."""

    path: str  # the owner's, wrappers and all
    owner: nn.Module
    attribute: str
    split: SplitState
    name: str
    key: str
    leaf: Tensor

    def says(self, text: str) -> str:
        return f"{self.split.path}: {self.name!r} {text}"


def note_frozen(owner: nn.Module, attribute: str, region: str, frozen: bool) -> None:
    """A verb has set the region's flag, so that is what the user wants."""
    known = _frozen.setdefault(owner, set())
    (known.add if frozen else known.discard)((attribute, region))


def check_running_trainer() -> None:
    """If a trainer is running, warn of each of its settings that does not reach the regions."""
    trainer = callers.running_trainer()
    if trainer is None or _checked.get(trainer) is trainer.state:
        return
    _checked[trainer] = trainer.state
    weights = _split_weights(trainer.model)
    engine = next(filter(None, map(flattened_by, trainer.model.parameters())), None)
    if weights and engine:
        is_dense = any(owner._slicenn_format == "dense" for _, owner, _, _ in weights)
        if is_dense and trainer.args.save_strategy != "no":
            raise SliceError(flattened.cause(engine))
        return
    reshard(trainer.model.modules())
    trainers.extend_overrides((owner, name, split.keys(name)) for _, owner, name, split in weights)
    parts = [
        _Part(path, owner, attribute, split, *leaf)
        for path, owner, attribute, split in weights
        for leaf in zip(
            split.names, split.keys(attribute), split.leaves(owner, attribute), strict=True
        )
    ]
    remedy = _REMEDY.format(type(trainer).__name__)
    for check in (_frozen_by_peft, _narrowed, _decay, _reference, _unspelled):
        message = next(check(trainer, parts), None)
        if message is not None:
            warnings.warn(message.replace("REMEDY", remedy), stacklevel=2)


def decayed(rule: Any, model: nn.Module) -> list[str]:
    """What a trainer's rule for weight decay picks, if a leaf counts as the weight it is in."""
    weights: dict[nn.Module, dict[str, str]] = {}
    for _, owner, attribute, split in _split_weights(model):
        weights.setdefault(owner, {}).update(dict.fromkeys(split.keys(attribute), attribute))
    return trainers.named_by_weight(rule, model, weights)


def _split_weights(model: nn.Module) -> list[tuple[str, nn.Module, str, SplitState]]:
    return [
        (path, module, attribute, split)
        for path, module in model.named_modules()
        for attribute, split in splits(module).items()
    ]


def _frozen_by_peft(trainer: Any, parts: Sequence[_Part]) -> Iterator[str]:
    for part in parts if trainers.has_adapter(trainer.model) else ():
        meant = (part.attribute, part.name) in _frozen.get(part.owner, ())
        # PEFT keeps a frozen original beside each module that it copies.
        spare = "original_module" in part.path.split(".")
        if part.name != REST and not (part.leaf.requires_grad or meant or spare):
            yield part.says(
                "will not train, as PEFT freezes all but its adapter. Call unfreeze() after "
                "get_peft_model(), or freeze() if that is meant. REMEDY to pass peft_config."
            )


def _narrowed(trainer: Any, parts: Sequence[_Part]) -> Iterator[str]:
    for part in parts:
        stored = part.split.region_dtypes.get(part.name)
        if stored and part.leaf.requires_grad and part.leaf.itemsize < stored.itemsize:
            yield part.says(
                f"was stored in {dtype_name(stored)} and has been cast to "
                f"{dtype_name(part.leaf.dtype)}, which rounds small updates away. REMEDY."
            )


def _decay(trainer: Any, parts: Sequence[_Part]) -> Iterator[str]:
    if not trainer.args.weight_decay:
        return
    rule = trainer.get_decay_parameter_names
    wrong = set(rule(trainer.model)) ^ set(decayed(rule, trainer.model))
    for part in parts:
        if part.leaf.requires_grad and join(part.path, part.key) in wrong:
            yield part.says(
                "does not get the weight decay of its weight, as the trainer goes by names. "
                "REMEDY, or give the region a name without 'bias' or 'norm'."
            )


def _reference(trainer: Any, parts: Sequence[_Part]) -> Iterator[str]:
    if not trainers.consults_a_reference(trainer):
        return
    reference = trainer.ref_model
    if reference is None:
        for part in parts if trainers.has_adapter(trainer.model) else ():
            if part.leaf.requires_grad and "modules_to_save" not in part.path.split("."):
                yield part.says(
                    "trains, and the reference model with it, as that is this model with its "
                    "adapter disabled. REMEDY, or pass a ref_model."
                )
        return
    name = getattr(reference, "name_or_path", None)
    if not name or name != getattr(trainer.model, "name_or_path", None):
        return
    theirs = {_bare(path): weight for path, weight in reference.named_parameters()}
    for part in parts:
        weight = theirs.get(_bare(join(part.path, part.attribute)))
        if weight is not None and _lacks(weight, part, resumed=trainer.state.global_step > 0):
            yield part.says(
                f"has values that the reference model lacks, as that was loaded from {name!r}. "
                "REMEDY, or pass a copy of this model as ref_model."
            )


def _lacks(weight: Tensor, part: _Part, resumed: bool) -> bool:
    """Whether a stock weight differs from the region. After a resume only its shape can tell."""
    split = part.split
    if part.name == REST or not (type(weight) is nn.Parameter or is_sharded(weight)):
        return False  # packed values cannot be compared
    if weight.shape != split.shape:
        return True
    if resumed:
        return False
    theirs = gathered(weight.detach())[split.partition.elements[part.name].key()]
    ours = gathered(part.leaf.detach()).to(theirs)
    return not torch.allclose(ours, theirs, rtol=2**-7, atol=2**-22)  # half precision rounds


def _bare(path: str) -> tuple[str, ...]:
    return tuple(step for step in path.split(".") if step not in WRAPPED_NAMES)


def _unspelled(trainer: Any, parts: Sequence[_Part]) -> Iterator[str]:
    """Given no tokenizer, TRL loads one by the model's name, which lacks the added tokens."""
    tokenizer, config = trainers.tokenizer_of(trainer), getattr(trainer.model, "config", None)
    for part in parts if tokenizer is not None else ():
        split = part.split
        elements = split.partition.elements[part.name]
        is_table = isinstance(part.owner, nn.Embedding) and isinstance(elements, Block)
        if not is_table or split.shape[0] != getattr(config, "vocab_size", None):
            continue
        assert isinstance(elements, Block)
        if part.leaf.requires_grad and as_indices(elements.axes[0]).min() > _last_id(tokenizer):
            yield part.says(
                "has rows that the trainer's tokenizer has no tokens for, so no text reaches "
                "them. Pass the tokenizer that they were added to as processing_class."
            )


def _last_id(tokenizer: Any) -> int:
    return max(tokenizer.get_vocab().values())
