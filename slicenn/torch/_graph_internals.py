"""Private torch API for reading autograd graphs. Pinned by `test_graph` and `test_gradients`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction


def is_custom(node: Any) -> bool:
    """Whether the node comes from an `autograd.Function`, written in Python or C++."""
    return isinstance(node, BackwardCFunction) or "CppNode" in node.name()


def inside_function_forward() -> bool:
    """Whether an `autograd.Function`'s forward is running, as a reentrant checkpoint's does.

    Unlike `no_grad`, that turns forward-mode gradients off too.
    """
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def transforming() -> bool:
    """Whether `vmap` or another `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def saved_tensors_intact(node: Any) -> bool:
    """Whether what the node saved is neither freed nor overwritten since. It runs no hook.

    Reading a saved tensor makes the same checks as the backward pass. One that has an unpack hook
    is not read, and need not be: freeing it removes the hook, and torch checks no version for it.
    """
    try:
        if isinstance(node, BackwardCFunction):
            raw, cls = node._raw_saved_tensors, node._forward_cls  # type: ignore[attr-defined]
            if _unhooked(raw) and not getattr(cls, "clear_saved_tensors_on_access", False):
                _ = node.saved_tensors  # type: ignore[attr-defined]
        else:
            for name in _saved_names(type(node)):
                if _unhooked(getattr(node, f"_raw{name}")):
                    getattr(node, name)
    except RuntimeError:
        return False
    return True


def _unhooked(raw: Any) -> bool:
    listed = raw if isinstance(raw, tuple) else [raw]
    return all(saved is None or saved.unpack_hook is None for saved in listed)


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]
