"""Adding tokens to a transformers model, and saving and loading them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from slicenn._core import manifest
from slicenn._core import tokens as core
from slicenn._core.errors import SliceError, about
from slicenn._core.loading import Held, Load
from slicenn._core.manifest import File
from slicenn._core.selector import Entry
from slicenn.hf._tables import Vocabulary
from slicenn.torch import _files
from slicenn.torch._freezing import set_trainable
from slicenn.torch._held import SPELLING, check_loads, named_leaves, run_loads
from slicenn.torch._surgery import check_dtype
from slicenn.torch._weights import Leaf, Weight, entries


def add_tokens(
    model: nn.Module,
    tokenizer: Any,
    tokens: Sequence[Any],
    *,
    name: str = "new",
    init: Mapping[str, str] | Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> list[int]:
    """Add tokens to a model and its tokenizer, as a trainable region. Nothing is frozen.

    Examples:
        >>> from transformers import AutoModelForCausalLM, AutoTokenizer
        >>> from slicenn import leaf
        >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        >>> add_tokens(model, tokenizer, ["<plural>"], init={"<plural>": " many"})
        [50257]
        >>> leaf(model, "new").shape, model.config.vocab_size
        (torch.Size([1, 768]), 50258)

    The region has the tokens' rows of the input embedding, of the output head, tied or not, and
    of the head's bias. Spare rows of a padded vocabulary are used first.

    Args:
        model: A transformers model, which may be wrapped. Changed in place.
        tokenizer: Changed in place.
        tokens: Strings, or `AddedToken`s, that the vocabulary lacks.
        name: The region's name. Adding more tokens later needs another.
        init: A dict of token to text, whose rows are averaged in each table; or a tensor with a
            row of the input embedding for each token. Any other row starts as its table's mean.
        dtype: How the rows are stored. The default is fp32 in a half-precision model.

    Returns:
        The tokens' ids, in the order given.
    """
    vocabulary = Vocabulary(model)
    additions = core.new_tokens(tokenizer, tokens)
    loads = _plan(vocabulary, name, additions.ids, dtype, fresh=True)
    rows = _initial_rows(vocabulary, tokenizer, additions, init)
    run_loads(model, loads, {})
    with torch.no_grad():
        for table, number, values in rows:
            named_leaves(table.value)[name].select(_axis(table), number).copy_(values)
    vocabulary.follow(loads)
    core.commit(tokenizer, additions)
    return additions.ids


def split_tokens(
    model: nn.Module, ids: Any, *, name: str = "tokens", dtype: torch.dtype | None = None
) -> list[int]:
    """Make the rows of existing tokens a trainable region. Nothing is frozen.

    Examples:
        >>> from transformers import BertConfig, BertForMaskedLM
        >>> from slicenn import leaves
        >>> model = BertForMaskedLM(BertConfig(hidden_size=12, num_hidden_layers=1))
        >>> split_tokens(model, [101, 102])
        [101, 102]
        >>> list(leaves(model, "tokens"))
        ['bert.embeddings.word_embeddings.weight:tokens', 'cls.predictions.bias:tokens']

    Args:
        model: A transformers model, which may be wrapped. Changed in place.
        ids: A list, range or array of token ids. The region's rows have this order.
        name: The region's name.
        dtype: How the rows are stored. The default is fp32 in a half-precision model.

    Returns:
        The ids, as a list.
    """
    vocabulary = Vocabulary(model)
    with about(vocabulary.tables[0].paths[0]):
        found = core.existing_ids(ids, vocabulary.size)
    run_loads(model, _plan(vocabulary, name, found, dtype, fresh=False), {})
    paths = {table.paths[0] for table in vocabulary.tables}
    set_trainable(
        model, [e for e in entries(model) if e.region == name and e.paths[0] in paths], []
    )
    return found


def save_tokens(model: nn.Module, tokenizer: Any, file: File, *selectors: str) -> None:
    """As `save_regions`, with the added tokens' strings, so that `load_tokens` can add them.

    By default every trainable leaf is saved. For a file of token rows alone, call `train_only`
    first, or pass the region's name.
    """
    vocabulary = Vocabulary(model)
    core.check_split(vocabulary.tables)
    save_chosen(vocabulary, tokenizer, file, _files.leaves_to_save(model, selectors), not selectors)


def save_chosen(
    vocabulary: Vocabulary,
    tokenizer: Any,
    file: File,
    chosen: Sequence[Entry[Leaf]],
    everything: bool,
) -> None:
    model, describe = vocabulary.survey.model, vocabulary.describe
    tokens = functools.partial(core.saved_tokens, tokenizer)
    _files.save(model, file, chosen, everything=everything, describe=describe, tokens=tokens)


def load_tokens(
    model: nn.Module,
    tokenizer: Any,
    file: File,
    *,
    name: str | None = None,
    check_base: bool = True,
) -> list[int]:
    """Turn a stock model and tokenizer into those that `save_tokens` saved.

    Embedding and head are found by role, not by path. An added token's row goes to the id that
    its string has in this tokenizer, or else to the next free one. Everything is checked before
    the model or the tokenizer changes.

    Args:
        model: A transformers model, which may be wrapped. Changed in place.
        tokenizer: Changed in place.
        file: From `save_tokens`, of either back end.
        name: Another name for the file's region, so that files trained apart fit in one model.
        check_base: Whether to refuse a model whose other rows are not those that were left out.

    Returns:
        The ids of the file's token rows in this model.
    """
    found, vocabulary = manifest.read(file), Vocabulary(model)
    weights = [vocabulary.describe(weight) for weight in vocabulary.survey.weights]
    loads, additions, ids = core.plan_tokens(found, weights, tokenizer, name, check_base)
    vocabulary.check_length(loads)
    _files.load(vocabulary.survey, file, found, loads)
    vocabulary.follow(loads)
    core.commit(tokenizer, additions)
    return ids


def _axis(table: Held[Weight]) -> int:
    assert table.token_axis is not None
    return table.token_axis


def _plan(
    vocabulary: Vocabulary, name: str, ids: list[int], dtype: torch.dtype | None, *, fresh: bool
) -> list[Load]:
    loads = []
    for table in vocabulary.tables:
        load, weight = core.plan_rows(table, name, ids, fresh=fresh), table.value
        if dtype is not None:
            with about(weight.path):
                check_dtype(dtype, weight.dtype)
                if not load.steps and named_leaves(weight)[name].dtype != dtype:
                    raise SliceError(f"region {name!r} has another dtype already. merge() first.")
            load = load._replace(dtypes={} if dtype == weight.dtype else {name: SPELLING[dtype]})
        loads.append(load)
    vocabulary.check_length(loads)
    check_loads(vocabulary.survey, loads)
    return loads


@torch.no_grad()
def _initial_rows(
    vocabulary: Vocabulary, tokenizer: Any, additions: core.Additions, init: Any
) -> list[tuple[Held[Weight], int, Tensor]]:
    """The rows that do not start as the mean: table, number within the region, and values."""
    if init is None:
        return []
    embedding = vocabulary.tables[0]
    if not isinstance(init, Mapping):
        rows = _as_rows(init, (len(additions.ids), embedding.shape[1]))
        return [(embedding, number, row) for number, row in enumerate(rows)]
    texts = core.initial_ids(tokenizer, additions, init)
    if any(max(ids) >= vocabulary.size for ids in texts.values()):
        raise SliceError("init has text with a token that the model has no row for. Reword it.")
    found = []
    wanted = [i for ids in texts.values() for i in ids]
    for table in vocabulary.tables if texts else ():
        module, attribute, _ = table.value.places[0]
        weight = getattr(module, attribute).detach()
        rows = weight.index_select(_axis(table), torch.tensor(wanted, device=weight.device))
        rows = rows.movedim(_axis(table), 0).to(torch.promote_types(rows.dtype, torch.float32))
        parts = rows.split([len(ids) for ids in texts.values()])
        found += [(table, number, part.mean(0)) for number, part in zip(texts, parts, strict=True)]
    return found


def _as_rows(init: Any, shape: tuple[int, int]) -> Tensor:
    remedy = f"Give a dict of token to text, or a tensor of shape {shape}."
    try:
        rows = torch.as_tensor(init).detach().clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise SliceError(f"init is a {type(init).__name__}. {remedy}") from error
    if rows.shape not in (shape, shape[1:], (1, shape[1])) or rows.is_meta:
        raise SliceError(f"init has shape {tuple(rows.shape)}. {remedy}")
    return rows.expand(shape)
