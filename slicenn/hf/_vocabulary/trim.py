"""`trim_vocabulary`: removing the tokens that some texts do not need."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Iterable

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from slicenn._core.errors import SliceError
from slicenn._core.tokenizer import renumbering, trimming
from slicenn._core.tokenizer.additions import vocabulary_of
from slicenn._core.tokenizer.aliases import Json
from slicenn.hf._vocabulary.cutting import Cutter
from slicenn.hf._vocabulary.trim_check import TrimCheck

_MOST_PADDING = 2048  # spare rows that any table may have; a long one may have a tenth


def trim_vocabulary(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    texts: Iterable[str],
    *,
    keep: Iterable[str | int] = (),
    min_count: int = 1,
) -> list[int]:
    """Remove the tokens that `texts` do not need, from the tokenizer and from every table.

    ```py
    with open("german.txt", encoding="utf-8") as lines:
        old_ids = trim_vocabulary(model, tokenizer, lines)
    export_merged(model, tokenizer, "small")
    ```

    Special and added tokens stay, and so do bytes and single characters, the parents of kept
    merges, the words of the chat template, and tokens that a config names. So whatever could be
    encoded still can, though the model has forgotten how to use what was cut. Tokens keep their
    order, and every id in the config, the generation config and the tokenizer follows.

    The result is a stock model, and a new base that has no name. Save it whole and open that
    folder, before you train anything that `save` should editor. Make any optimizer, pipeline or
    processor anew, since they hold the old tables or ids.

    Args:
        model: A transformers model without regions or adapters. Changed in place.
        tokenizer: BPE, WordPiece or Unigram. Changed in place.
        texts: Strings, such as a file's lines. They are read once.
        keep: More tokens to keep, as ids or strings. A string keeps the token that is spelled so,
            and those that it encodes to.
        min_count: How often the texts must use a token. With 1, they split as before, and give
            the same logits for the tokens that stay.

    Returns:
        The old id of each token that stays, in the order of the new ids.

    Raises:
        SliceError: If the texts are empty; if the tokenizer is of another kind, or not the model's;
            if the model has regions or an adapter, or its tables are quantized or distributed; or
            if it would compute something else with the new ids.
    """
    if isinstance(min_count, bool) or not isinstance(min_count, numbers.Integral) or min_count < 1:
        raise SliceError(f"min_count is {min_count!r}. Give a whole number, one or more.")
    token_count = max(vocabulary_of(tokenizer).values()) + 1
    state = renumbering.state_of(tokenizer)
    cutter = Cutter(model, tokenizer)
    _check_belongs(state, token_count, cutter.size)
    size = max(token_count, cutter.size)
    ids, strings = trimming.given_tokens(keep, size)
    used = trimming.used_ids(tokenizer, state, texts, min_count, strings + cutter.prompts())
    special = {number for number in tokenizer.all_special_ids if number is not None}
    named = cutter.needed_ids()
    kept = sorted(trimming.complete(state, used | ids | named | special))
    new_ids = {old: new for new, old in enumerate(kept)}
    new_state = renumbering.renumbered(state, new_ids)

    unusual = named | renumbering.listed_ids(state)  # an image's token needs an image, for one
    ordinary = [old for old in kept if old < cutter.size and old not in unusual]
    check = TrimCheck(cutter.base, kept, ordinary)
    tables = {table.weight.path: table.weight.first_leaf for table in cutter.tables}
    is_inference = any(table.is_inference() for table in tables.values())
    with torch.inference_mode(is_inference), contextlib.ExitStack() as undo:
        cutter.cut(kept, undo)
        check.verify()
        renumbering.commit(tokenizer, new_state, new_ids)
        undo.pop_all()
    cutter.reset_base_record(tables)
    return [old for old in kept if old < size]


def _check_belongs(state: Json, token_count: int, rows: int) -> None:
    """Refuse another model's tokenizer, or one that was trimmed with another model already."""
    added = {token["id"] for token in state["added_tokens"]}
    last = max(renumbering.model_tokens(state["model"]).keys() - added, default=0)
    if last >= rows or rows - token_count > max(_MOST_PADDING, rows // 10):
        raise SliceError(
            f"the tokenizer has {token_count:,} tokens, and the model has rows for {rows:,}. Pass "
            "the model's own tokenizer, as it was before any trimming."
        )
