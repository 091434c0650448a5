"""Reading the nodes of an autograd graph. `test_graph.py` and `test_gradients.py` pin this."""

from __future__ import annotations

import functools
from typing import Any

from torch.autograd.function import BackwardCFunction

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
    return all(_readable(node, raw) and _readable(node, name, raw) for name, raw in names.items())


def _readable(node: Node, name: str, unless_hooked: str | None = None) -> bool:
    try:
        if unless_hooked is None:
            getattr(node, name)
        else:
            raw = getattr(node, unless_hooked)
            listed = raw if isinstance(raw, tuple) else [raw]
            if all(saved is None or saved.unpack_hook is None for saved in listed):
                getattr(node, name)
    except RuntimeError:
        return False
    return True


@functools.cache
def _saved_names(kind: type) -> dict[str, str]:
    """The attributes that unpack a node's saved tensors, each with the one that does not."""
    return {name.removeprefix("_raw"): name for name in dir(kind) if name.startswith("_raw_saved_")}
