"""TRL's fused head, made to compute a gradient for only the rows of the head that train.

TRL gives `lm_head.weight` to an autograd function of its own, which has a gradient for all of the
table or for none. Here that function gets the table as if it were frozen, so it still computes
every result, and the gradient of the hidden states. A second function adds the gradient of the
trainable rows, for which it needs only their own logits and the softmax's normalizer.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from slicenn._core.elements import as_indices
from slicenn._core.partition import Partition
from slicenn.hf._trainer.trl.trl_compat import HeadApply, HeadCall, HeadResults, replacing_head
from slicenn.torch._compat import internals
from slicenn.torch._proxy.weight_proxy import WeightProxy, frozen_proxy
from slicenn.torch._storage.assemble import cat, joined, without_autocast
from slicenn.torch._storage.plans import Flags

_MAX_ROWS = 1 / 4  # of the table. With more, there is little to save over TRL's fused kernels
_MAX_LOGITS = 2**24  # at a time, in the backward pass


def trainable_rows_only() -> AbstractContextManager[None]:
    """A block in which TRL's fused head spares the gradient of a split head's frozen rows."""
    return replacing_head(_with_row_gradient)


def log_probs_only() -> AbstractContextManager[None]:
    """A block in which the head skips the metrics, as the one that TRL gives a reference does."""
    return replacing_head(
        lambda stock, call: stock(*call._replace(outputs=("log_probs",)).arguments)
    )


def _with_row_gradient(stock: HeadApply, call: HeadCall) -> HeadResults:
    if internals.tracing() or not _has_few_rows(call):
        return stock(*call.arguments)
    assert isinstance(call.weight, WeightProxy)
    split, leaves = call.weight.source.split, call.weight.source.leaves
    trainable = [position for position, leaf in enumerate(leaves) if leaf.requires_grad]
    rows = joined(leaves, trainable, 0, split.weight_dtype(leaves))
    known = split.plan(_row_ids, leaves)
    for position in set(trainable) - known.keys():
        on_host = as_indices(split.partition.leaf_axes[position])
        known[position] = torch.tensor(on_host, device=rows.device)
    call = call._replace(weight=frozen_proxy(split, leaves))
    log_probs, entropy, *others = stock(*call.arguments)
    ids = cat([known[position] for position in trainable], 0)
    return *_RowGradient.apply(call, ids, rows, log_probs, entropy), *others


def _row_ids(partition: Partition, device: torch.device, flags: Flags) -> dict[int, Tensor]:
    """A plan that comes to hold the token ids of each leaf that trains, by the leaf's position."""
    return {}


def _has_few_rows(call: HeadCall) -> bool:
    """Whether a few whole rows of the head train, under a softmax over the whole vocabulary."""
    weight = call.weight
    if not (isinstance(weight, WeightProxy) and weight.is_whole and torch.is_grad_enabled()):
        return False
    split, leaves = weight.source.split, weight.source.leaves
    if hasattr(weight, "ds_status"):  # under ZeRO-3, TRL gathers the very tensor that it is given
        return False
    weight.source.check_readable()
    is_plain = all(option is None for option in call.options) and split.cut_axis == 0
    count = sum(len(leaf) for leaf in leaves if leaf.requires_grad)
    return is_plain and 0 < count <= _MAX_ROWS * split.shape[0]


def _logits(products: Tensor, call: HeadCall) -> tuple[Tensor, Tensor | float]:
    """The head's outputs after scaling, capping and temperature, and the derivative of that."""
    logits, cap = products.float() * call.logit_scale, call.final_logit_softcapping
    slope = call.logit_scale / call.temperature
    if cap is None:
        return logits / call.temperature, slope
    capped = torch.tanh(logits / cap)
    return capped * (cap / call.temperature), (1 - capped * capped) * slope


class _RowGradient(torch.autograd.Function):
    """Passes the log-probabilities and the entropy through, and gives `rows` their gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        call: HeadCall,
        ids: Tensor,
        rows: Tensor,
        log_probs: Tensor,
        entropy: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        hidden, targets, device = call.hidden, call.targets, call.hidden.device.type
        is_cast = torch.is_autocast_enabled(device)
        dtype = ctx.dtype = torch.get_autocast_dtype(device) if is_cast else hidden.dtype
        bias = None if call.bias is None else call.bias.to(dtype, copy=True)
        with without_autocast(hidden):
            # The normalizer is what lies between the target's logit and its log-probability.
            target_rows = F.embedding(targets, call.weight).to(dtype)
            products = torch.bmm(hidden.to(dtype)[:, None], target_rows[:, :, None]).flatten()
            products = products if bias is None else products + bias[targets]
            normalizer = _logits(products, call)[0] - log_probs
        ctx.set_materialize_grads(False)  # the entropy is mostly only logged
        ctx.call = call._replace(hidden=None, weight=None, bias=None)  # type: ignore[arg-type]
        row_bias = None if bias is None else bias[ids]
        ctx.save_for_backward(hidden, ids, rows, row_bias, normalizer, log_probs, entropy)
        return log_probs.clone(), None if entropy is None else entropy.clone()

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_log_probs: Tensor | None, grad_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, ids, rows, bias, normalizer, log_probs, entropy = ctx.saved_tensors
        total, matrix = torch.zeros_like(rows, dtype=torch.float32), rows.to(ctx.dtype)
        step = max(1, _MAX_LOGITS // len(ids))
        with without_autocast(hidden):
            for start in range(0, len(hidden), step):
                tokens = slice(start, start + step)
                inputs = hidden[tokens].to(ctx.dtype)
                products = inputs @ matrix.t()
                logits, slope = _logits(products if bias is None else products + bias, ctx.call)
                log_p = logits - normalizer[tokens, None]
                p, grad = log_p.exp(), torch.zeros_like(log_p)
                if grad_log_probs is not None:
                    is_target = ids == ctx.call.targets[tokens, None]
                    complement = -log_probs[tokens, None].expm1()  # 1 - p, also where p is near 1
                    grad += grad_log_probs[tokens, None] * torch.where(is_target, complement, -p)
                if grad_entropy is not None:
                    grad -= grad_entropy[tokens, None] * p * (log_p + entropy[tokens, None])
                total += (grad * slope).to(ctx.dtype).t() @ inputs
        return None, None, total.to(rows.dtype), grad_log_probs, grad_entropy
