"""Reading an autograd graph without running it."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from slicenn._core.errors import SliceError
from slicenn.torch._compat import autograd, internals
from slicenn.torch._compat.autograd import Node
from slicenn.torch._proxy.weight_proxy import WeightProxy

Output = Tensor | float | None  # a loss that was skipped is often a number, or None

# What is noted on nodes: an attribute of a gate, and keys of any node's `metadata`.
_GATE, _GUARDED, _INPUTS = "slicenn_is_shut", "slicenn_guarded", "slicenn_inputs"
_ALWAYS_FAIL = ("torch::autograd::Error", "torch::autograd::NotImplemented")


def can_backward(output: Output) -> bool:
    """Whether a backward pass from `output` can run. It runs none, and changes nothing.

    Examples:
        >>> from slicenn import can_backward
        >>> loss = torch.ones(3, requires_grad=True).exp().sum()
        >>> can_backward(loss), can_backward(loss.detach())
        (True, False)
        >>> loss.backward()
        >>> can_backward(loss)
        False

    It is false when there is no graph, when an earlier pass has freed any part of it, and when a
    tensor that it saved has been changed in place, as by an optimizer's step.

    Raises:
        SliceError: If `output` is no tensor, number or `None`.
    """
    return _runnable([as_tensor(output)])[0]


def backward(
    outputs: Output | Iterable[Output],
    grads: Tensor | Iterable[Tensor | None] | None = None,
    *,
    retain_graph: bool = False,
) -> list[bool]:
    """One backward pass from the outputs that allow one. Returns which of them did.

    Examples:
        >>> from slicenn import backward
        >>> x = torch.ones(2, requires_grad=True)
        >>> backward([x.sum(), torch.tensor(1.0), 2 * x.sum()])
        [True, False, True]
        >>> x.grad
        tensor([3., 3.])

    Args:
        outputs: A tensor, or several. `can_backward` decides which take part.
        grads: The gradient of each output. A scalar's may be `None`.
        retain_graph: Whether to keep the graph for another pass.

    Raises:
        SliceError: If `grads` do not fit the outputs. Nothing has run then.
    """
    tensors = [as_tensor(output) for output in listed(outputs)]
    seeds = [None] * len(tensors) if grads is None else listed(grads)
    if len(seeds) != len(tensors):
        raise SliceError(
            f"there are {len(tensors)} outputs and {len(seeds)} grads. Give one for each output, "
            "with None for a scalar."
        )
    able = _runnable(tensors)
    chosen = [(i, tensor) for i, tensor in enumerate(tensors) if tensor is not None and able[i]]
    for number, tensor in chosen:
        _check_seed(number, tensor, seeds[number])
    if chosen:
        torch.autograd.backward(
            [tensor for _, tensor in chosen], [seeds[i] for i, _ in chosen], retain_graph
        )
    return able


def mark_gate(node: Node, shut: Callable[[], bool]) -> None:
    """Tell `reach` that nothing passes `node` while `shut()`."""
    setattr(node, _GATE, shut)


def keep_absent_gradients_absent(start: Node) -> None:
    """Make the nodes behind `start` return None, and not zeros, when their gradient is None.

    torch's own nodes do. A custom function, such as a fast path or a compiled block, is handed
    zeros instead, and the zeros that it returns would let weight decay move its parameters.
    """

    def guard(node: Node) -> bool:
        if _GUARDED in node.metadata:
            return False  # and so is all that lies behind it
        node.metadata[_GUARDED] = True
        if hides_a_graph(node):
            node.register_prehook(functools.partial(_refuse_absent, node.name()))
        elif autograd.is_custom(node):
            node.register_hook(_drop_if_absent)
        return True

    for _ in walk(_inputs(start), guard):
        pass


def _drop_if_absent(
    made: Sequence[Tensor | None], given: Sequence[Tensor | None]
) -> tuple[None, ...] | None:
    return (None,) * len(made) if all(grad is None for grad in given) else None


def _refuse_absent(name: str, given: Sequence[Tensor | None]) -> None:
    if all(grad is None for grad in given):
        raise SliceError(
            f"{name} lies wholly behind a closed gate, and would run a backward pass of its own "
            "that gives parameters zeros. Checkpoint with use_reentrant=False, or use "
            "stop_gradient(). This backward pass is incomplete: discard its gradients."
        )


def listed(items: Any) -> list[Any]:
    """An argument that is one item or several, as a list."""
    several = isinstance(items, Iterable) and not isinstance(items, Tensor | Mapping | str)
    return list(items) if several else [items]


def as_tensor(output: object) -> Tensor | None:
    """An output as an ordinary tensor. None for a number or None, which have no graph."""
    if isinstance(output, WeightProxy):
        with torch.enable_grad():
            return output.value()
    if output is None or isinstance(output, numbers.Number):
        return None
    if not isinstance(output, Tensor):
        raise SliceError(
            f"an output is a {type(output).__name__}, not a tensor. Pass a tensor from it, such as "
            "output.loss."
        )
    return output


def _check_seed(number: int, output: Tensor, grad: object) -> None:
    """Raise unless `grad` can be the gradient of that output in `autograd.backward`."""
    if grad is None:
        if output.numel() == 1 and not output.is_complex():
            return
        problem = "it is not a real scalar. Reduce it to one, as with .sum(), or"
    elif not isinstance(grad, Tensor):
        problem = f"its grad is a {type(grad).__name__}. Instead,"
    elif grad.shape != output.shape or grad.is_complex() != output.is_complex():
        problem = f"its grad is {grad.dtype} of shape {tuple(grad.shape)}. Instead,"
    else:
        return
    raise SliceError(
        f"output {number}: {problem} give a {output.dtype} tensor of shape {tuple(output.shape)} "
        "in grads."
    )


def _inputs(node: Node) -> list[Node]:
    """The nodes that `node` passes gradients to.

    torch 2.13 frees the nodes that Python has seen by recursion, and so crashes when a deep graph
    that was walked is dropped. Python frees nested containers in a loop: holding the inputs in
    one leaves the job to it, and keeps nothing alive that the node did not.
    """
    inputs = [source for source, _ in node.next_functions if source is not None]
    node.metadata[_INPUTS] = inputs
    return inputs


def walk(roots: Iterable[Node], passes: Callable[[Node], bool] = lambda _: True) -> Iterator[Node]:
    """Yield each node behind `roots` once, without recursion. Stop at nodes that fail `passes`."""
    pending = [root for root in dict.fromkeys(roots) if root is not None]
    seen = set(pending)  # this also keeps the nodes alive, and so their identities fixed
    while pending:
        node = pending.pop()
        yield node
        if not passes(node):
            continue
        for source in _inputs(node):
            if source not in seen:
                seen.add(source)
                pending.append(source)


def _runnable(outputs: Sequence[Tensor | None]) -> list[bool]:
    """Whether each output can run its backward pass, which goes on even past a closed gate."""
    users: dict[Node, list[Node]] = {}
    pending = []
    for node in walk(output.grad_fn for output in outputs if output is not None):
        for source in _inputs(node):
            users.setdefault(source, []).append(node)
        if node.name() in _ALWAYS_FAIL or not autograd.saved_tensors_intact(node):
            pending.append(node)
    failing = set()
    while pending:
        failing.add(pending[-1])
        pending += users.pop(pending.pop(), ())
    return [t is not None and t.requires_grad and t.grad_fn not in failing for t in outputs]


def is_shut(node: Node) -> bool:
    """Whether the node is that of a gate whose valve is closed now."""
    return hasattr(node, _GATE) and getattr(node, _GATE)()


def hides_a_graph(node: Node) -> bool:
    """Whether the node reruns a forward pass in its backward pass, hiding those parameters.

    Reentrant checkpoints, torch's and others', are known by name. Reversible layers keep modules.
    """
    if not autograd.is_custom(node):
        return False
    kept = internals.tree_leaves(getattr(node, "__dict__", {}))
    return (
        "checkpoint" in node.name().lower()
        or hasattr(node, "run_function")
        or any(isinstance(getattr(item, "__self__", item), nn.Module) for item in kept)
    )
