"""A split weight's entry in a dense `state_dict()`."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from slicenn.torch._compat import internals
from slicenn.torch._proxy.sources import Source
from slicenn.torch._proxy.weight_proxy import WeightProxy
from slicenn.torch._storage.state import Leaves, SplitState


class StateDictEntry(WeightProxy):
    """What a stock layer's entry is to its weight: a detached alias, which costs no memory.

    It reads the leaves' current values, and a write to it reaches them. It holds the leaves' memory
    and not the parameters, so a later cast, merge or unload leaves it as it was.
    """

    outlives_data_assignment = False

    @classmethod
    def of(cls, split: SplitState, leaves: Leaves) -> StateDictEntry:
        shell = torch.empty(split.shape, dtype=split.weight_dtype(leaves), device="meta")
        source = Source(split, [leaf.detach() for leaf in leaves])
        return cls.make(source, shell, (), tracked=False, transposed=False)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "_is_param":
            trains = vars(self).pop("wants_gradient", False)
            self._become(nn.Parameter(self.value(), trains))
        elif name == "data" and isinstance(value, Tensor):
            self._assign_data(value)
        else:
            super().__setattr__(name, value)

    def _assign_data(self, values: Tensor) -> None:
        """As with a stock entry, `entry.data = values` parts it from the model."""
        if isinstance(values, WeightProxy):
            if values.source.identity == self.source.identity and values.views == self.views:
                return  # as after `entry.data += 1`
            values = values.value()
        self.source.split.forget_entry()  # torch swaps no tensor that has a weak reference
        self._become(values.detach())

    def _become(self, tensor: Tensor) -> None:
        with internals.without_torch_function():
            torch.utils.swap_tensors(self, tensor)

    # `nn.Parameter(entry)`, which `load_state_dict(assign=True)` also calls, detaches the entry,
    # sets the result's flag, and marks it with `_is_param`. That turns it into a real parameter.

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        vars(self)["wants_gradient"] = requires_grad
        return self

    def value(self, whole: Tensor | None = None) -> Tensor:
        if vars(self).get("wants_gradient"):
            raise self.source.refusal("its state dict entry cannot take a gradient. Use .clone().")
        return super().value(whole)
