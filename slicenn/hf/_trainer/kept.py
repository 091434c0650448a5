"""What trains when a trainer is made, kept through what its constructor does to the model."""

from __future__ import annotations

from torch import Tensor, nn

from slicenn._core.partition import REST
from slicenn.hf._trainer.checkpoints import adapted
from slicenn.torch._module.installing import splits
from slicenn.torch._module.weights import Leaf, ModelIndex
from slicenn.torch._training.freezing import set_trainable


class Kept:
    """TRL freezes all but a new adapter, and casts what trains in a quantized model to bf16."""

    def __init__(self, model: nn.Module) -> None:
        leaves = ModelIndex(model).leaves()
        self._had_adapter = adapted(model) is not None
        self._selected = any(map(_was_frozen_by_hand, leaves))
        # A cast through `.data` leaves these tensors, with all their bits, to us.
        self._values: dict[int, tuple[nn.Parameter, Tensor]] = {
            id(leaf.array): (leaf.array, leaf.array.data)
            for leaf in leaves
            if leaf.array.requires_grad
        }

    def restore(self, model: nn.Module) -> None:
        """`model` is the same one, or a wrapper around it."""
        leaves = ModelIndex(model).leaves()
        # Where nothing was frozen, a new adapter is meant to train in place of the base.
        regions_only = not (self._selected or self._had_adapter) and adapted(model) is not None
        train = [
            leaf
            for leaf in leaves
            if id(leaf.array) in self._values and not (regions_only and leaf.name == REST)
            # For `modules_to_save`, PEFT trains a copy and never runs the original.
            if not all("original_module" in path.split(".") for path in leaf.paths)
        ]
        for leaf in train:
            values = self._values[id(leaf.array)][1]
            if leaf.array.itemsize < values.itemsize:
                leaf.array.data = values.to(leaf.array.device)
        set_trainable(ModelIndex(model), train, [])


def _was_frozen_by_hand(leaf: Leaf) -> bool:
    """Quantized layers and tables of positions may come frozen."""
    owner = leaf.weight.owners[0].module
    if leaf.array.requires_grad or (isinstance(owner, nn.Embedding) and not splits(owner)):
        return False
    return all(type(parameter) is nn.Parameter for parameter in owner.parameters(recurse=False))
