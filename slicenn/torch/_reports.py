"""Reports on a torch model: `summary`, `plot`, `snapshot` and `reach`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from torch import Tensor, nn

from slicenn._core.errors import SliceError, listing
from slicenn._core.pickling import pickled_as
from slicenn._core.reports import picture
from slicenn._core.reports.snapshot import LeafReader, Snapshot
from slicenn._core.reports.summary import Summary, summarize
from slicenn.torch._compat.autograd import Node
from slicenn.torch._compat.distributed import is_sharded
from slicenn.torch._module.weights import ModelIndex
from slicenn.torch._storage.assemble import to_numpy
from slicenn.torch._surgery.optimizers import Optimizers, OptimizerSync
from slicenn.torch._training.freezing import leaves as leaves_in
from slicenn.torch._training.graph import Output, as_tensor, hides_a_graph, is_shut, listed, walk

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def summary(model: nn.Module, optimizer: Optimizers = None) -> Summary:
    """What trains, leaf by leaf. Print it before a long run.

    Examples:
        >>> from slicenn import SlicedEmbedding, at, freeze, summary
        >>> table = SlicedEmbedding(1000, 8, regions={"new": at[-3:]})
        >>> freeze(table, "rest")
        >>> summary(table).trainable, summary(table).total
        (24, 8000)

    The table folds each wholly frozen module into one line. In a long table, like layers share
    their lines, as `layers.{0..11}`. `.rows` always has every leaf.

    Args:
        model: Any module, split or not.
        optimizer: One or a list. The table then gives each leaf's present rate, and flags a
            trainable leaf that no optimizer holds.

    Raises:
        SliceError: If a lazy layer has no shape yet.
    """
    index, rates = ModelIndex(model), OptimizerSync(optimizer).rates
    return summarize(index, index.leaves(), None if optimizer is None else rates)


def plot(model: nn.Module, path: str) -> Figure:
    """A matplotlib figure of one weight's regions: solid if they train, hatched if frozen.

    Examples:
        >>> from slicenn import SlicedLinear, at, plot
        >>> layer = SlicedLinear(10, 4, regions={"left": at[:, :5]})
        >>> figure = plot(layer, "weight")  # a notebook shows it, and figure.savefig() writes it

    Axis 0 runs down, and the other axes across. Parts too thin to see are drawn wider. It needs
    the `plot` extra.

    An axis with more than 128 parts is sampled. Its label says when parts are widened or sampled.

    Args:
        model: Any module, split or not.
        path: One parameter, or a linear, convolution or embedding layer, as for `split`.

    Raises:
        SliceError: Unless `path` names exactly one weight.
    """
    return picture.plot(ModelIndex(model), path)


def snapshot(model: nn.Module, *selectors: str) -> Snapshot:
    """Copy the selected leaves' values, to learn later which have changed. The default is all.

    Examples:
        >>> import torch
        >>> from slicenn import SlicedTensor, at, leaf, snapshot
        >>> vector = SlicedTensor(torch.zeros(4), {"last": at[-1]})
        >>> before = snapshot(vector)
        >>> _ = nn.init.constant_(leaf(vector, "last"), 0.5)
        >>> before.moved()
        {'weight:last': 0.5}
        >>> before.assert_unchanged("rest")

    The copies are kept on the CPU, and those of quantized weights stay packed. Buffers are not
    included. On a sharded model, every rank must make the same calls.

    It compares values, whatever their dtypes are then and now.

    Raises:
        SliceError: If a selector matches nothing, or a leaf has no values yet.
    """
    return _LeafReader(model).snapshot(selectors)


@pickled_as("torch.snapshot_reader")
class _LeafReader(LeafReader):
    index_type, to_numpy = ModelIndex, to_numpy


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
