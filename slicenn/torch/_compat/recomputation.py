"""Noticing that a checkpoint recomputes a layer with other regions disabled than at first.

An activation checkpoint runs its layers again during the backward pass, and restores none of their
state. Autograd numbers its nodes in the order that it makes them, so the number of the node that is
running tells on which side of a `disabled` block the first pass ran.
"""

from __future__ import annotations

from collections import deque

import torch

from slicenn._core.errors import SliceError
from slicenn.torch._compat.internals import inside_backward

_MOST_SWITCHES = 256  # a graph that is older than so many is not checked


class Switches:
    """Which regions of one weight were disabled from each node number on."""

    def __init__(self) -> None:
        self._history = deque([(0, frozenset[str]())], _MOST_SWITCHES)

    def note(self, disabled: frozenset[str]) -> None:
        """Record a switch, unless it is part of a function that a checkpoint repeats."""
        if not (inside_backward() or _inside_checkpoint()):
            self._history.append((torch.autograd._get_sequence_nr(), disabled))

    def check_recomputation(self, path: str) -> None:
        """Raise if a backward pass is running the weight's layer on the other side of a switch."""
        node = None if torch.compiler.is_compiling() else torch._C._current_autograd_node()
        if node is None:
            return
        made, now = node._sequence_nr(), self._history[-1][1]
        if next((names for start, names in reversed(self._history) if start <= made), now) != now:
            raise SliceError(
                f"{path}: a checkpoint is recomputing it with other regions disabled than in the "
                "forward pass, so the gradient would be wrong. Call backward() on the same side "
                "of the disabled() block as the forward pass, or turn checkpointing off."
            )


def _inside_checkpoint() -> bool:
    """Whether a non-reentrant checkpoint is running. A reentrant one has one node, made before."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
