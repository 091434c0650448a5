"""`train_tokens`, and the defaults of its loop."""

from __future__ import annotations

import contextlib
import itertools
import math
import numbers
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import nn
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from slicenn._core.errors import SliceError, listing, suggest, warn
from slicenn._core.model.edits import WeightInfo
from slicenn._core.tables.rows import token_regions
from slicenn._core.tokenizer.pieces import backend_without
from slicenn._core.tokenizer.subwords import kind_of
from slicenn.hf._evaluation.scores import continues_text
from slicenn.hf._model.tables import Vocabulary
from slicenn.hf._teaching.distillation import Lesson
from slicenn.hf._teaching.own_texts import own_texts
from slicenn.hf._teaching.passages import Batch, Passage, batches, choose
from slicenn.torch._compat.zero import is_partitioned
from slicenn.torch._module.weights import Weight

# The tokens of text that are read for each new token. A small model is quick, and reads more.
_LEAST_READ, _MOST_READ, _READ_TIMES_PARAMETERS = 80, 400, 10**10
_MOST_PASSES = 4
_FEWEST_STEPS = 100
_RATE = 1.5  # times the spread of a table's values, over the square root of the steps
_BIAS_RATE = 0.02
_MOMENTUM = 0.9
_WARM_UP = 0.05  # of the steps
_OWN_TEXTS, _OWN_LENGTH = 256, 32


def train_tokens(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    texts: Iterable[str],
    *,
    name: str = "new",
    keep: Iterable[str] | None = None,
    steps: int | None = None,
    lr: float | None = None,
    seed: int = 0,
) -> None:
    """Train the rows of new tokens, so that the model reads each as it read its pieces.

    ```py
    lines = Path("german.txt").read_text(encoding="utf-8").splitlines()
    extend_vocabulary(model, tokenizer, lines, 1000)
    train_tokens(model, tokenizer, lines)
    ```

    A model with a language head also learns to write them. Nothing but the region changes:
    `requires_grad`, gradients and the training mode are afterwards as they were. It trains on the
    model's devices, and shows its progress on a terminal.

    Args:
        model: A transformers decoder, encoder or encoder-decoder, which may be wrapped.
        tokenizer: The one that has the new tokens.
        texts: Strings, such as a file's lines, which are read once. Up to 100 short passages are
            taken for each token. It warns of tokens that never occur.
        name: The region of rows, as `add_tokens` or `extend_vocabulary` named it.
        keep: Texts on which the model should stay as it is. By default, a decoder writes its own.
        steps: How many steps to take. The default grows with the number of tokens.
        lr: The peak learning rate of Muon. The default follows the spread of each table's values.
        seed: Decides the order of the passages, and all else that is drawn.

    Raises:
        SliceError: If there is no such region, the tokenizer lacks its tokens or is written in
            Python, or the texts hold none of them; if the model is sharded or does not run on
            text alone; or if the loss is not finite, in which case the rows are left as they were.
    """
    _check_settings(steps, lr)
    vocabulary = Vocabulary(model, tokenizer)
    tables, ids = _region(vocabulary, tokenizer, name)
    base, backend = vocabulary.base, backend_without(tokenizer, ())
    passages, kept, seen = choose(backend, texts, ids)
    if keep is not None:
        kept += itertools.chain(*choose(backend, keep, ids, "keep")[:2])
    _report_absent(tokenizer, ids, seen)

    tokens = min(max(len(ids) // 4, 256), 2048)  # in a step
    steps = steps or max(_tokens_to_read(model, len(ids), passages) // tokens, _FEWEST_STEPS)
    rates = {table.weight.array(name): _rate(vocabulary, table, lr, steps) for table in tables}
    has_head = any("head" in table.roles for table in tables)
    with _training_only(model, rates):
        lesson = Lesson(base, tokenizer, ids, has_head, seed)
        if keep is None and continues_text(base):
            count, length = min(2 * steps, _OWN_TEXTS), min(_OWN_LENGTH, lesson.longest // 2)
            written = own_texts(base, tokenizer, ids, count, length, seed)
            kept += itertools.chain(*choose(backend, written, ids)[:2])
        _train(lesson, batches(backend, passages, kept, tokens, seed), rates, steps)


def _train(
    lesson: Lesson, source: Iterator[Batch], rates: dict[nn.Parameter, float], steps: int
) -> None:
    optimizers = [_optimizer(leaf) for leaf in rates]
    for step in tqdm(range(steps), "Training tokens", leave=False, disable=None):
        lesson.loss(next(source)).backward()
        gradients = [leaf.grad for leaf in rates if leaf.grad is not None]
        if not torch.nn.utils.get_total_norm(gradients).isfinite():
            raise SliceError(
                f"the gradient at step {step + 1} is not finite, so the rows were put back. Lower "
                "lr, or load the model in bfloat16 or float32."
            )
        share = min((step + 1) / (_WARM_UP * steps), 1) * (1 - step / steps)
        for optimizer, lr in zip(optimizers, rates.values(), strict=True):
            optimizer.param_groups[0]["lr"] = share * lr
            optimizer.step()
            optimizer.zero_grad()


def _optimizer(leaf: nn.Parameter) -> torch.optim.Optimizer:
    if leaf.dim() != 2:
        return torch.optim.Adam([leaf])
    # The gradients of a head's rows nearly all point one way. Muon evens the directions out.
    scaling = "match_rms_adamw"
    return torch.optim.Muon([leaf], weight_decay=0, momentum=_MOMENTUM, adjust_lr_fn=scaling)


@contextlib.contextmanager
def _training_only(model: nn.Module, leaves: Collection[nn.Parameter]) -> Iterator[None]:
    """Freeze all else, and turn dropout off. After an error, the leaves get their values back."""
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    modes = [(module, module.training) for module in model.modules()]
    earlier = [(leaf, leaf.detach().clone(), leaf.grad) for leaf in leaves]
    try:
        model.eval().requires_grad_(False)
        for leaf in leaves:
            leaf.requires_grad, leaf.grad = True, None
        with torch.inference_mode(False):
            yield
    except Exception:  # Ctrl-C keeps what was learned
        for leaf, values, _ in earlier:
            leaf.detach().copy_(values)
        raise
    finally:
        for parameter, flag in flags:
            parameter.requires_grad = flag
        for module, mode in modes:
            module.training = mode
        for leaf, _, gradient in earlier:
            leaf.grad = gradient


def _check_settings(steps: int | None, lr: float | None) -> None:
    if steps is not None and not (isinstance(steps, numbers.Integral) and steps > 0):
        raise SliceError(f"steps is {steps!r}. Give a whole number above zero.")
    if lr is not None and not (isinstance(lr, numbers.Real) and 0 < lr < math.inf):
        raise SliceError(f"lr is {lr!r}. Give a number above zero.")


def _region(
    vocabulary: Vocabulary, tokenizer: PreTrainedTokenizerBase, name: str
) -> tuple[list[WeightInfo[Weight]], list[int]]:
    """The tables that have the region, and its tokens' ids."""
    regions = token_regions(vocabulary.tables[0])
    if name not in regions:
        raise SliceError(
            f"the model has no tokens named {name!r}. {suggest(name, regions)} add_tokens() and "
            "extend_vocabulary() make them."
        )
    ids = regions[name].tolist()
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SliceError(
            f"this {type(tokenizer).__name__} is {kind_of(tokenizer)}, and does not tell where its "
            "tokens lie in a text. Train the rows in your own loop."
        )
    if not set(ids) <= set(tokenizer.get_vocab().values()):
        raise SliceError(
            f"the tokenizer lacks the tokens of {name!r}. Pass the one that they were added to."
        )
    tables = [table for table in vocabulary.tables if name in token_regions(table)]
    if any(t.weight.is_sharded or is_partitioned(t.weight.first_leaf) for t in tables):
        raise SliceError("the model is sharded. Call train_tokens() before sharding it.")
    return tables, ids


def _report_absent(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], seen: set[int]) -> None:
    if not seen:
        raise SliceError(
            f"texts hold none of the new tokens, such as {tokenizer.decode(ids[0])!r}. Give some "
            "text that uses them."
        )
    # A merge that only leads to longer tokens is in the texts, though no split of them ends in it.
    used = "\0".join(tokenizer.convert_ids_to_tokens(sorted(seen)))
    unused = tokenizer.convert_ids_to_tokens([number for number in ids if number not in seen])
    absent = [token for token in unused if token.removeprefix("##") not in used]
    if absent:
        warn(f"texts never use {listing(absent)}, so the model cannot learn to read these tokens.")


def _tokens_to_read(model: nn.Module, count: int, passages: Sequence[Passage]) -> int:
    affordable = _READ_TIMES_PARAMETERS // sum(p.numel() for p in model.parameters())
    wanted = count * min(max(affordable, _LEAST_READ), _MOST_READ)
    return min(wanted, _MOST_PASSES * sum(passage.length for passage in passages))


def _rate(vocabulary: Vocabulary, table: WeightInfo[Weight], lr: float | None, steps: int) -> float:
    if len(table.shape) == 1:
        return _BIAS_RATE
    if lr is not None:
        return float(lr)
    length = table.row_count
    rows = vocabulary.row_reader(table)(np.arange(0, length, max(length // 2048, 1)))
    return _RATE * float((rows - rows.mean(0)).std()) / math.sqrt(steps)
