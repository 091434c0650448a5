"""Reading autograd's private node state. `test_graph.py` and `test_recomputation.py` pin it."""

from __future__ import annotations

import functools
from collections import deque
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from slicenn._core.errors import SliceError
from slicenn.torch._compat.internals import inside_backward

Node = Any  # torch gives its kinds of node no common class


def is_custom(node: Node) -> bool:
    """Whether the node comes from an `autograd.Function`, written in Python or C++."""
    return isinstance(node, BackwardCFunction) or "CppNode" in node.name()


def saved_tensors_intact(node: Node) -> bool:
    """Whether what the node saved is neither freed nor overwritten since. It runs no hook.

    Reading a saved tensor makes the same checks as the backward pass. One that has an unpack hook
    is not read, and need not be: freeing it removes the hook, and torch checks no version for it.
    """
    if not isinstance(node, BackwardCFunction):
        names = _saved_names(node.__class__)
    elif getattr(node._forward_cls, "clear_saved_tensors_on_access", False):  # type: ignore[attr-defined]
        return _readable(node, "_raw_saved_tensors")
    else:
        names = {"saved_tensors": "_raw_saved_tensors"}
    return all(_readable(node, raw, name) for name, raw in names.items())


def _readable(node: Node, raw_name: str, name: str | None = None) -> bool:
    """Whether a saved tensor can be read in its raw form and, if it has no hook, as `name`."""
    try:
        raw = getattr(node, raw_name)
        listed = raw if isinstance(raw, tuple) else [raw]
        if name and all(saved is None or saved.unpack_hook is None for saved in listed):
            getattr(node, name)
    except RuntimeError:
        return False
    return True


@functools.cache
def _saved_names(kind: type) -> dict[str, str]:
    """The attributes that unpack a node's saved tensors, each with the one that does not."""
    return {name.removeprefix("_raw"): name for name in dir(kind) if name.startswith("_raw_saved_")}


_MOST_SWITCHES = 256  # a graph that is older than so many is not checked


class Switches:
    """When one weight's regions were disabled and enabled, by autograd's sequence numbers.

    Gradient checkpointing must recompute a layer with the regions that its forward pass had.
    """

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
