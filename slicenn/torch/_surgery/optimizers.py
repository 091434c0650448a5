"""Moving optimizers' parameter groups and state when a weight's leaves are replaced."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from slicenn._core.model import editor as core
from slicenn._core.model.editor import JOINT, Membership, is_per_element
from slicenn._core.partition import REST
from slicenn.torch._module.weights import Leaf, Weight

Optimizers = Optimizer | Sequence[Optimizer] | None
Group = dict[str, Any]
# In a group: the address of each region that was merged out of it, and its position there.
_VACANT = "vacant_regions"


class OptimizerSync(core.OptimizerSync[Weight]):
    """Moves parameter groups and state in torch optimizers, as a verb replaces leaves."""

    def __init__(self, given: Optimizers) -> None:
        super().__init__(given, "param_groups")
        self._groups = [
            {id(p): group for group in o.param_groups for p in group["params"]}
            for o in self.optimizers
        ]

    def _holding(self, leaf: Tensor) -> list[tuple[Optimizer, Group]]:
        """Each optimizer that has the leaf, with its group there."""
        pairs = zip(self.optimizers, self._groups, strict=True)
        return [(optimizer, groups[id(leaf)]) for optimizer, groups in pairs if id(leaf) in groups]

    def rates(self, leaf: Leaf) -> list[float | None]:
        """The learning rate of each group that holds the leaf."""
        rates = (group.get("lr") for _, group in reversed(self._holding(leaf.array)))
        return [None if rate is None else float(rate) for rate in rates]

    def memberships(self, leaf: Leaf) -> list[Membership]:
        memberships = []
        for optimizer, group in self._holding(leaf.array):
            joint = isinstance(getattr(optimizer, "optimizer", optimizer), torch.optim.LBFGS)
            state = {JOINT: []} if joint else optimizer.state.get(leaf.array, {})
            memberships.append(Membership(optimizer, group, state))
        return memberships

    def has_vacancy(self, leaf: Leaf) -> bool:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return any(leaf.address in group.get(_VACANT, ()) for group in groups)

    def remove(self, leaf: Tensor, address: str | None = None) -> None:
        """Remove a leaf. Given its `address`, a later region of that address gets its position."""
        for optimizer, group in self._holding(leaf):
            optimizer.state.pop(leaf, None)
            place = [id(p) for p in group["params"]].index(id(leaf))
            self._replace_in_group(optimizer, group, leaf, {})
            for vacant in sorted(group.get(_VACANT, {}).values()):
                place += vacant <= place
            if address is not None:
                group.setdefault(_VACANT, {})[address] = place

    def add_to_param_group(self, leaf: Leaf) -> None:
        """Add a region to the optimizers. It reuses the position of a merged one of its name."""
        new = leaf.array
        for optimizer, groups in zip(self.optimizers, self._groups, strict=True):
            for group in (g for g in optimizer.param_groups if leaf.address in g.get(_VACANT, ())):
                if id(new) in groups:
                    optimizer.state.pop(new, None)
                    self._replace_in_group(optimizer, groups[id(new)], new, {})
                place = group[_VACANT].pop(leaf.address)
                place -= sum(vacant < place for vacant in group[_VACANT].values())
                group["params"].insert(place, new)
                group.get("param_names", []).insert(place, leaf.address)
                groups[id(new)] = group
                _initialize_state(optimizer, group, new)
                if not group[_VACANT]:
                    del group[_VACANT]
        siblings = [other for other in leaf.weight.leaves if self._holding(other)]
        if leaf.weight.partition.stays_overlay and siblings and not self._holding(new):
            self.add(siblings[0], leaf.name, new)

    def divide(
        self, old: Tensor, new: dict[str, Tensor], cut: Callable[[Tensor, str], Tensor]
    ) -> None:
        """Replace `old` by `new`, whose per-element state is `cut(state, region)`."""
        for optimizer, group in self._holding(old):
            state = optimizer.state.pop(old, {})
            for name, leaf in new.items():
                for key, value in state.items():
                    if is_per_element(value, old):
                        share = _as_state_of(cut(value.to_dense(), name), value, old, leaf)
                    else:
                        share = copy.deepcopy(value)
                    optimizer.state[leaf][key] = share
            self._replace_in_group(optimizer, group, old, new)

    def rename(self, old: Tensor, new: Tensor) -> None:
        """Replace `old` by a `rest` of the same shape, whatever its state is like."""
        for optimizer, group in self._holding(old):
            if old in optimizer.state:
                optimizer.state[new] = optimizer.state.pop(old)
            self._replace_in_group(optimizer, group, old, {REST: new})

    def join(
        self,
        old: Sequence[Tensor],
        new: Tensor,
        joined: Callable[[list[Tensor | None], torch.dtype], Tensor],
    ) -> None:
        """Replace `old` by `new`, whose per-element state is `joined(states, dtype)`.

        It joins the group of the leaves that train or have state, which the checks found to be one.
        """
        has_state = [any(o.state.get(leaf) for o, _ in self._holding(leaf)) for leaf in old]
        pairs = zip(old, has_state, strict=True)
        lead = next((leaf for leaf, stateful in pairs if stateful or leaf.requires_grad), old[0])
        for optimizer, group in self._holding(lead):
            states = [optimizer.state.pop(leaf, {}) for leaf in old]
            for leaf, state in zip(old, states, strict=True):
                for key, value in state.items():
                    if is_per_element(value, leaf) and optimizer.state[new].get(key) is None:
                        whole = joined([s.get(key) for s in states], value.dtype)
                        optimizer.state[new][key] = _as_state_of(whole, value, leaf, new)
                    else:
                        optimizer.state[new].setdefault(key, value)
            self._replace_in_group(optimizer, group, lead, {None if lead is new else "": new})
        for leaf in (leaf for leaf in old if leaf is not new):
            self.remove(leaf)

    def add(self, source: Tensor, name: str, new: Tensor) -> None:
        """Put `new` in the groups of `source`, just after it, with fresh state."""
        for optimizer, group in self._holding(source):
            self._replace_in_group(optimizer, group, source, {None: source, name: new})
            _initialize_state(optimizer, group, new)

    def arrange(self, leaves: Sequence[Tensor]) -> None:
        """Sort a weight's leaves in their groups as in the model: saved state loads by order."""
        if not self.optimizers:
            return
        ranks = {id(leaf): rank for rank, leaf in enumerate(leaves)}
        for group in {id(g): g for leaf in leaves for _, g in self._holding(leaf)}.values():
            rank_at = {i: ranks[id(p)] for i, p in enumerate(group["params"]) if id(p) in ranks}
            order = sorted(rank_at, key=rank_at.__getitem__)
            for column in (group[key] for key in ("params", "param_names") if key in group):
                for place, value in zip(rank_at, [column[i] for i in order], strict=True):
                    column[place] = value

    def _replace_in_group(
        self, optimizer: Optimizer, group: Group, old: Tensor, new: Mapping[Any, Tensor]
    ) -> None:
        """Replace `old`, which a group may list twice, by `new`: leaves by their region's name.

        The key None keeps the old parameter name, and the key "" is for an unsplit weight.
        """
        first, *repeats = [place for place, leaf in enumerate(group["params"]) if leaf is old]
        columns: dict[str, list[Any]] = {"params": list(new.values())}
        if "param_names" in group:
            name = group["param_names"][first]
            stem = name.partition(":")[0]
            columns["param_names"] = [name if r is None else f"{stem}:{r}".rstrip(":") for r in new]
        for key, values in columns.items():
            for place in reversed(repeats):
                del group[key][place]
            group[key][first : first + 1] = values
        groups = self._groups[[id(o) for o in self.optimizers].index(id(optimizer))]
        del groups[id(old)]
        groups.update({id(leaf): group for leaf in new.values()})


def _initialize_state(optimizer: Optimizer, group: Group, new: Tensor) -> None:
    if "initial_accumulator_value" in group:  # Adagrad makes its state in its constructor
        options = {k: group[k] for k in ("initial_accumulator_value", "fused") if k in group}
        optimizer.state[new] = torch.optim.Adagrad([new], **options).state[new]


def _as_state_of(part: Tensor, state: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """The share `part` of the leaf `old`'s optimizer state, in the form that `new` needs.

    It gets the strides of `new`, and its dtype too if the state had that of `old`.
    """
    dtype = new.dtype if state.dtype == old.dtype else state.dtype
    made = torch.empty_like(new, dtype=dtype, device=part.device).copy_(part)
    return made.to_sparse(state.sparse_dim()) if state.is_sparse else made
