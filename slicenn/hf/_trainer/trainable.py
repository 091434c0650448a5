"""Undoing what PEFT and a trainer's constructor do to the leaves that are meant to train.

PEFT freezes all but its adapter, and TRL casts what trains in a quantized model to bf16.
"""

from __future__ import annotations

from torch import Tensor, nn

from slicenn._core.partition import REST
from slicenn.hf._model.adapters import adapter_holder
from slicenn.torch._module.weights import Leaf, ModelIndex
from slicenn.torch._storage.state import splits
from slicenn.torch._training.freezing import set_trainable
from slicenn.torch._transformers.beside_peft import is_frozen_on_purpose


class TrainableLeaves:
    """A model's trainable leaves and their values, from before a trainer's constructor runs."""

    def __init__(self, model: nn.Module) -> None:
        leaves = ModelIndex(model).leaves()
        # Where nothing was frozen, a new adapter is meant to train in place of the base.
        self._adapter_replaces_base = adapter_holder(model) is None and not any(
            map(_was_frozen_by_user, leaves)
        )
        self._trained = {leaf.array for leaf in leaves if leaf.array.requires_grad}
        # A cast through `.data` leaves these tensors as they are, with all their bits.
        self._values: dict[Tensor, Tensor] = {
            leaf.array: leaf.array.data
            for leaf in leaves
            if leaf.array.requires_grad or leaf.name != REST
        }

    def restore(self, model: nn.Module) -> None:
        """Have them train again, in their dtypes. `model` may since have been wrapped."""
        index = ModelIndex(model)
        leaves = [x for x in index.leaves() if x.array in self._values and not is_unused(x)]
        if adapter_holder(model) is None:
            train = [leaf for leaf in leaves if leaf.array in self._trained]
        else:
            train = list(filter(self._trains_beside_adapter, leaves))
        for leaf in train:
            values = self._values[leaf.array]
            if leaf.array.itemsize < values.itemsize:
                leaf.array.data = values.to(leaf.array.device)
        set_trainable(index, train, [])

    def _trains_beside_adapter(self, leaf: Leaf) -> bool:
        if leaf.name == REST:
            return not self._adapter_replaces_base
        return leaf.array in self._trained or not is_meant_frozen(leaf)


def is_meant_frozen(leaf: Leaf) -> bool:
    return is_frozen_on_purpose(*leaf.weight.attributes[0], leaf.name)


def is_unused(leaf: Leaf) -> bool:
    """Whether it is only in a module that PEFT keeps beside the copy that it trains."""
    return all("original_module" in path.split(".") for path in leaf.paths)


def _was_frozen_by_user(leaf: Leaf) -> bool:
    """Quantized layers and tables of positions may come frozen."""
    owner = leaf.weight.owners[0].module
    if leaf.array.requires_grad or (isinstance(owner, nn.Embedding) and not splits(owner)):
        return False
    return all(type(parameter) is nn.Parameter for parameter in owner.parameters(recurse=False))
