"""`reach`: which leaves a backward pass would give a gradient."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from torch import Tensor, nn

from slicenn._core.errors import SliceError, listing
from slicenn.torch._compat.autograd import Node
from slicenn.torch._compat.distributed import is_sharded
from slicenn.torch._training.freezing import leaves as leaves_in
from slicenn.torch._training.graph import Output, as_tensor, hides_a_graph, is_shut, listed, walk


def reach(
    model: nn.Module, output: Output | Iterable[Output]
) -> dict[str, Literal["frozen", "reached", "unreached"]]:
    """For each leaf's address, whether a backward pass from `output` would give it a gradient.

    Examples:
        >>> import torch
        >>> from slicenn import at, freeze, reach, split
        >>> heads = nn.ModuleList([nn.Linear(4, 2, bias=False), nn.Linear(4, 2, bias=False)])
        >>> split(heads, "0", {"last": at[-1]})
        >>> freeze(heads, "rest")
        >>> reach(heads, heads[0](torch.ones(4)))
        {'0.weight:rest': 'frozen', '0.weight:last': 'reached', '1.weight': 'unreached'}

    It reads the graph, and runs no backward pass. A reached leaf's gradient may be all zeros, as
    for embedding rows that no id hit. Where part of the graph is hidden, as by a reentrant
    checkpoint, it raises rather than call a leaf unreached.

    Raises:
        SliceError: If part of the graph is hidden, or FSDP2 has sharded a leaf that seems
            unreached.
    """
    leaves = leaves_in(model)
    tensors = [t for t in map(as_tensor, listed(output)) if t is not None and t.requires_grad]
    nodes = list(walk((tensor.grad_fn for tensor in tensors), lambda node: not is_shut(node)))
    ends = [node.variable for node in nodes if node.name() == "torch::autograd::AccumulateGrad"]
    reached = {id(tensor) for tensor in (*tensors, *ends)}
    missed = {a: p for a, p in leaves.items() if p.requires_grad and id(p) not in reached}
    if missed and nodes:
        _check_visible(missed, nodes)
    return {
        address: "unreached" if address in missed else "reached" if p.requires_grad else "frozen"
        for address, p in leaves.items()
    }


def _check_visible(missed: Mapping[str, Tensor], nodes: Sequence[Node]) -> None:
    """Refuse to call leaves unreached if the graph may use them without showing it."""
    sharded = [address for address, parameter in missed.items() if is_sharded(parameter)]
    if sharded:
        raise SliceError(
            f"cannot tell whether the output reaches {listing(sharded, 3)}: FSDP computes with "
            "gathered copies of its parameters. Call reach() before sharding the model."
        )
    hiding = next((node for node in nodes if hides_a_graph(node)), None)
    if hiding is not None:
        raise SliceError(
            f"cannot tell whether the output reaches {listing(missed, 3)}: {hiding.name()} builds "
            "its graph only during the backward pass. Checkpoint with use_reentrant=False, or "
            "call reach() on a pass without checkpointing."
        )
