"""Refusing a write to a split weight inside `torch.compile`. `test_compiled_writes.py` pins this.

The compiler cannot trace a weight proxy, so there `layer.weight` is an assembled copy, and a write
to it would be lost. Tracing runs each operation on fake tensors, whose version counters then show
any write. The check runs once for each graph, and adds nothing to it.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from slicenn._core.errors import SliceError
from slicenn.torch._compat import internals

if TYPE_CHECKING:
    from torch._dynamo.comptime import ComptimeContext
    from torch.fx import Node, Proxy

_FAKE = "example_value"  # the key of a node's fake tensor


class _WriteError(SliceError, AssertionError):
    """Dynamo lets an `AssertionError` through, and reports most others as its own bugs."""


def read_only(weight: Tensor) -> Tensor:
    """Return `weight`. If Dynamo is tracing, compilation fails should the graph write to it."""
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_check_after_tracing)
    return weight


def _check_after_tracing(context: ComptimeContext) -> None:
    copy = cast("Proxy", context.get_local("weight").as_proxy()).node
    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output

    def check(_: object) -> None:
        aliases = _with_views(copy)
        fakes = internals.tree_leaves([node.meta[_FAKE] for node in aliases])
        users = [user for node in aliases for user in node.users]
        # `weight.data = ...` ends the graph, which then returns the copy for Python to assign to.
        assigns_data = "mutate tensor data" in output.compile_subgraph_reason.reason
        if (
            any(map(internals.version, fakes))  # `.data` has a counter of its own
            or any(_writes_to_list(user, aliases) for user in users)
            or (assigns_data and any(user.op == "output" for user in users))
        ):
            raise _WriteError(
                "a split weight cannot be written to inside torch.compile. Move the write out of "
                "the compiled code, or into a function marked with torch.compiler.disable."
            )

    output.add_graph_finalizer(check)


def _with_views(node: Node) -> list[Node]:
    """The node, and each later one whose tensor shares its memory."""
    aliases = [node]
    for user in (user for alias in aliases for user in alias.users):  # which grows meanwhile
        value = user.meta.get(_FAKE)
        fakes = (x for x in internals.tree_leaves(value) if isinstance(x, Tensor))
        if user not in aliases and any(internals.share_storage(x, node.meta[_FAKE]) for x in fakes):
            aliases.append(user)
    return aliases


def _writes_to_list(call: Node, aliases: list[Node]) -> bool:
    """Whether it is like `_foreach_mul_([weight], 2)`, which counts no write to a fake tensor."""
    is_in_place = re.fullmatch("_foreach_.*_", getattr(call.target, "__name__", ""))
    return bool(is_in_place) and not set(aliases).isdisjoint(cast(list[object], call.args[0]))
