"""An overlay's product with an input: the stock product with the base, and a thin one for regions.

The base is only read, so the same code serves floats and quantized weights.

- Regions of whole inputs: the base's product gets zeros for those inputs, and theirs is added.
- Regions of whole outputs: their product overwrites those outputs.
- Other blocks, and single elements: their difference from the base, read afresh, is added.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn.torch._compat import internals
from slicenn.torch._kernels import products
from slicenn.torch._kernels.products import Piece, block_gradient, kept_for_gradient, sum_products
from slicenn.torch._kernels.scattered import add_scattered, has_sparse_kernels
from slicenn.torch._storage import plans
from slicenn.torch._storage.assemble import cat, joined, restrict
from slicenn.torch._storage.plans import OverlayPlan
from slicenn.torch._storage.state import Leaves, SplitState


class _Mode(enum.Enum):
    """What the regions' products do to the base's product."""

    REPLACE_INPUTS = enum.auto()
    REPLACE_OUTPUTS = enum.auto()
    ADD = enum.auto()


# The input's gradient is a product with the transposed weight, where the two axes trade roles.
_TRANSPOSED = {
    _Mode.REPLACE_INPUTS: _Mode.REPLACE_OUTPUTS,
    _Mode.REPLACE_OUTPUTS: _Mode.REPLACE_INPUTS,
    _Mode.ADD: _Mode.ADD,
}


class _Call(NamedTuple):
    """The arguments of one product that take no gradient."""

    split: SplitState
    plan: OverlayPlan
    mode: _Mode
    out_axis: int

    def base_product(self, x: Tensor, rest: Tensor, bias: Tensor | None) -> Tensor:
        quantization, outputs = self.split.quantization, self.split.base[0]
        if quantization is None:
            return F.linear(x, _outputs_first(rest, self.out_axis), bias)
        y = quantization.times(x, rest, bias)
        return y if y.shape[-1] == outputs else y[..., :outputs].contiguous()

    def pieces(self, blocks: Sequence[Tensor]) -> list[Piece]:
        """The blocks, each with the outputs and inputs that it covers."""
        out_axis = self.out_axis
        return [
            Piece(block, where.spans[out_axis], where.spans[1 - out_axis])
            for block, where in zip(blocks, self.plan.blocks, strict=True)
        ]


def product(
    x: Tensor, split: SplitState, leaves: Leaves, bias: Tensor | None, out_axis: int
) -> Tensor | None:
    """`F.linear` for an overlay that has its outputs along `out_axis`. None says to assemble it."""
    quantization = split.quantization
    if quantization is None:
        return _product_with_growth(x, split, leaves, bias, out_axis)
    if out_axis:
        return None
    y = _product_with_growth(x.to(quantization.compute_dtype(x)), split, leaves, bias, out_axis)
    return y.to(x.dtype) if y is not None and quantization.casts_back else y


def _product_with_growth(
    x: Tensor, split: SplitState, leaves: Leaves, bias: Tensor | None, out_axis: int
) -> Tensor | None:
    """The product with the base and its regions, and then with each grown region in turn."""
    plan = split.plan(plans.overlay, leaves)
    if not plan.grown:
        return _product_with_base(x, split, plan, leaves, bias, out_axis)
    inputs = split.base[1 - out_axis]
    y = _product_with_base(x[..., :inputs], split, plan, leaves, None, out_axis)
    if y is None:
        return None
    for position, axis in plan.grown:
        block = _outputs_first(leaves[position].to(_dtype(x, split, leaves)), out_axis)
        if axis == out_axis:
            y = cat([y, F.linear(x[..., :inputs], block).to(y.dtype)], -1)
        else:
            y = y + F.linear(x[..., inputs : inputs + block.shape[1]], block)
            inputs += block.shape[1]
    return y if bias is None else y + bias.to(y.dtype)


def _product_with_base(
    x: Tensor,
    split: SplitState,
    plan: OverlayPlan,
    leaves: Leaves,
    bias: Tensor | None,
    out_axis: int,
) -> Tensor | None:
    """The product with the base and the regions that cover it. None says to assemble them."""
    rest, recording = leaves[0], torch.is_grad_enabled()
    base_trains = recording and rest.requires_grad
    # The custom derivatives are for real numbers, and give the base no gradient.
    plain = base_trains or internals.tracing() or x.is_complex()
    dtype = _dtype(x, split, leaves)
    blocks = [joined(leaves, where.leaves, split.cut_axis or 0, dtype) for where in plan.blocks]
    if plan.axis is not None:
        mode = _Mode.REPLACE_OUTPUTS if plan.axis == out_axis else _Mode.REPLACE_INPUTS
    elif (
        base_trains  # a difference would leave rounding errors in the covered elements' gradient
        or not plan.is_worth_correcting
        or (plan.scattered and (plain or not has_sparse_kernels(x)))
    ):
        return None
    else:
        mode, blocks = _Mode.ADD, _differences(blocks, split.rest_floats(rest), plan)
    if out_axis:
        blocks = [block.t() for block in blocks]
    call = _Call(split, plan, mode, out_axis)
    if not blocks and not plan.scattered and split.quantization is None:
        return call.base_product(x, rest, bias)
    if plain:
        return _with_plain_operations(call, x, rest, bias, blocks)

    flat, pieces = x.reshape(-1, x.shape[-1]), call.pieces(blocks)
    if recording:
        kept = [kept_for_gradient(flat, piece) for piece in pieces]
        y = _OverlayProduct.apply(call, flat, bias, rest, *blocks, *kept)
    else:
        y = call.base_product(_without_covered(flat, plan, mode), rest, bias)
        _write_regions(y, flat, bias, mode, pieces, [None] * len(blocks))
    for region in plan.scattered:
        difference = leaves[region.leaf].to(dtype) - rest.flatten().index_select(0, region.offsets)
        by_output, by_input = region.by_axis[out_axis], region.by_axis[1 - out_axis]
        y = add_scattered(y, flat, difference, by_output, by_input)
    return y.view(*x.shape[:-1], y.shape[1])


def _dtype(x: Tensor, split: SplitState, leaves: Leaves) -> torch.dtype:
    """The dtype that the regions compute in. A quantized layer follows its input."""
    return leaves[0].dtype if split.quantization is None else x.dtype


def _outputs_first(matrix: Tensor, out_axis: int) -> Tensor:
    return matrix.t() if out_axis else matrix


def _differences(blocks: Sequence[Tensor], base: Tensor, plan: OverlayPlan) -> list[Tensor]:
    """Each block, less the part of the base that it covers."""
    return [
        block - restrict(restrict(base, 0, where.spans[0]), 1, where.spans[1]).to(block.dtype)
        for block, where in zip(blocks, plan.blocks, strict=True)
    ]


def _with_plain_operations(
    call: _Call, x: Tensor, rest: Tensor, bias: Tensor | None, blocks: Sequence[Tensor]
) -> Tensor:
    """The product, with operations that autograd, compilers and every transform support."""
    if not blocks:
        return call.base_product(x, rest, bias)
    if call.mode is _Mode.REPLACE_OUTPUTS:
        y = call.base_product(x, rest, None)
        for block, where in zip(blocks, call.plan.blocks, strict=True):
            assert where.index is not None
            y = y.index_copy(-1, where.index.to(y.device), F.linear(x, block).to(y.dtype))
        return y if bias is None else y + bias.to(y.dtype)
    y = call.base_product(_without_covered(x, call.plan.masks_on(x.device), call.mode), rest, bias)
    return y + sum_products(x, call.pieces(blocks), y.shape[-1]).to(y.dtype)


def _without_covered(x: Tensor, plan: OverlayPlan, mode: _Mode) -> Tensor:
    """The input of the base's product."""
    return plan.zero_covered(x) if mode is _Mode.REPLACE_INPUTS else x


def _write_regions(
    y: Tensor,
    x: Tensor,
    bias: Tensor | None,
    mode: _Mode,
    pieces: Sequence[Piece],
    columns: Sequence[Tensor | None],
) -> None:
    """Write the pieces' products with a 2-D `x` into `y`, the base's product with `bias` added.

    `columns` has what each piece reads of `x`, if the caller has gathered that already.
    """
    for (block, writes, reads), source in zip(pieces, columns, strict=True):
        source = restrict(x, 1, reads) if source is None else source
        if source.dtype != y.dtype or block.dtype != y.dtype:  # as under autocast
            source, block = source.to(y.dtype), block.to(y.dtype)
        if writes is None:
            y.addmm_(source, block.t())
            continue
        part = products.thin_product(source, block).to(y.dtype)
        if mode is _Mode.REPLACE_OUTPUTS and bias is not None:
            part += restrict(bias, 0, writes)
        products.write_columns(y, part, writes, overwrite=mode is _Mode.REPLACE_OUTPUTS)


class _OverlayProduct(torch.autograd.Function):
    """Keeps for the backward pass only the columns of the input that trainable regions read.

    The arguments after `rest` are the blocks, and then those columns for each. The columns are
    arguments so that a second derivative can reach `x` through them.
    """

    @staticmethod
    def forward(
        ctx: Any, call: _Call, x: Tensor, bias: Tensor | None, rest: Tensor, *tensors: Any
    ) -> Tensor:
        count, is_packed = len(call.plan.blocks), call.split.quantization is not None
        # Saving a quantized parameter would strip what its library has attached to it.
        ctx.call, ctx.packed = call, rest if is_packed else None
        ctx.save_for_backward(None if is_packed else rest, *tensors)
        y = call.base_product(_without_covered(x, call.plan, call.mode), rest, bias)
        _write_regions(y, x, bias, call.mode, call.pieces(tensors[:count]), tensors[count:])
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        rest, *saved = ctx.saved_tensors
        count = len(call.plan.blocks)
        pieces, kept = call.pieces(saved[:count]), saved[count:]
        rows = [restrict(grad, 1, piece.writes) for piece in pieces]
        grad_x = None
        if ctx.needs_input_grad[1]:
            base = call.split.rest_floats(ctx.packed) if rest is None else rest
            matrix = _outputs_first(base.to(grad.dtype), call.out_axis)
            transposed, mode = [piece.transposed() for piece in pieces], _TRANSPOSED[call.mode]
            grad_x = _without_covered(grad, call.plan, mode) @ matrix
            _write_regions(grad_x, grad, None, mode, transposed, rows)
        grad_blocks = [
            None if columns is None else block_gradient(part, columns.to(grad.dtype))
            for part, columns in zip(rows, kept, strict=True)
        ]
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return None, grad_x, grad_bias, None, *grad_blocks, *[None] * count
