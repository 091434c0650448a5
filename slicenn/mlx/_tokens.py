"""Adding tokens to an mlx-lm model, and saving and loading them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from slicenn._core import manifest, refusals
from slicenn._core import tokens as core
from slicenn._core.errors import SliceError, about
from slicenn._core.loading import Load
from slicenn._core.manifest import File
from slicenn.mlx import _files
from slicenn.mlx._assemble import assemble
from slicenn.mlx._freezing import set_trainable
from slicenn.mlx._held import SPELLING, check_loads, named_leaves, run_loads
from slicenn.mlx._lookup import lookup
from slicenn.mlx._tables import Vocabulary
from slicenn.mlx._targets import check_dtype
from slicenn.mlx._weights import Weight


def add_tokens(
    model: nn.Module,
    tokenizer: Any,
    tokens: Sequence[Any],
    *,
    name: str = "new",
    init: Mapping[str, str] | mx.array | None = None,
    dtype: mx.Dtype | None = None,
) -> list[int]:
    """Give a model and its tokenizer new tokens, and return their ids. Nothing is frozen.

    ```py
    model, tokenizer = mlx_lm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    add_tokens(model, tokenizer, ["<plural>"], init={"<plural>": " many"})
    slicenn.mlx.train_only(model, "new")
    ```

    Their rows become a trainable region of the embedding, and of the head and its bias if those
    are separate. A padded table gives up its spare rows before it grows. `model.args.vocab_size`
    follows, and so does the detokenizer that `mlx_lm.generate` prints with.

    Args:
        model: From `mlx_lm.load`, quantized or not. Changed in place.
        tokenizer: mlx-lm's, or one from transformers. Changed in place.
        tokens: Strings or `AddedToken`s. One that the vocabulary already has is refused.
        name: Of the region. Each later call needs a name of its own.
        init: Token to a text, whose rows are averaged; or an array with an embedding for each
            token. Rows that it does not give start as the mean of their table.
        dtype: To store the rows in. Half-precision models get fp32 unless this says otherwise.
    """
    vocabulary, inner = Vocabulary(model), _unwrapped(tokenizer)
    additions = core.new_tokens(inner, tokens)
    loads = _plan(vocabulary, name, additions.ids, dtype, fresh=True)
    rows = _initial_rows(vocabulary, inner, additions, init)
    run_loads(model, loads, {})
    for weight, number, values in rows:
        region = named_leaves(weight)[name].array
        region[number] = values
        mx.eval(region)
    vocabulary.follow(loads)
    _commit(tokenizer, additions)
    return additions.ids


def split_tokens(
    model: nn.Module, ids: Any, *, name: str = "tokens", dtype: mx.Dtype | None = None
) -> list[int]:
    """As `add_tokens`, for tokens that the model has. Their rows keep their values.

    Examples:
        >>> from slicenn.mlx import leaves
        >>> from slicenn.mlx.lm import split_tokens
        >>> model = nn.Module()
        >>> model.embed_tokens, model.lm_head = nn.Embedding(100, 8), nn.Linear(8, 100, bias=False)
        >>> split_tokens(model, [7, 3])
        [7, 3]
        >>> list(leaves(model, "tokens"))
        ['embed_tokens.weight:tokens', 'lm_head.weight:tokens']

    Args:
        model: Changed in place.
        ids: A list, range or array. The region has its rows in this order.
        name: Of the region, which is trainable. Nothing is frozen.
        dtype: To store the rows in. Half-precision models get fp32 unless this says otherwise.
    """
    vocabulary = Vocabulary(model)
    with about(vocabulary.tables[0].paths[0]):
        found = core.existing_ids(ids, vocabulary.size)
    run_loads(model, _plan(vocabulary, name, found, dtype, fresh=False), {})
    set_trainable(model, [named_leaves(table.value)[name] for table in vocabulary.tables], [])
    return found


def save_tokens(model: nn.Module, tokenizer: Any, file: File, *selectors: str) -> None:
    """Write a `save_regions` file that also says which strings the added rows belong to.

    Without selectors it holds all that trains, so freeze the rest first for a small file.
    """
    vocabulary = Vocabulary(model)
    core.check_split(vocabulary.tables)
    tokens = functools.partial(core.saved_tokens, _unwrapped(tokenizer))
    _files.save(model, file, selectors, vocabulary.describe, tokens)


def load_tokens(
    model: nn.Module,
    tokenizer: Any,
    file: File,
    *,
    name: str | None = None,
    check_base: bool = True,
) -> list[int]:
    """Add a file's tokens and their rows to a stock model and tokenizer, and return their ids.

    The file may come from transformers, and the model may be a quantized form of its base: the
    rows stay floats. A token that the tokenizer lacks gets the next free id.

    Args:
        model: From `mlx_lm.load`. Changed in place, once the whole file has been checked.
        tokenizer: Changed in place.
        file: Written by `save_tokens`, here or in `slicenn.hf`.
        name: A new name for the region, to keep it apart from another file's.
        check_base: Whether the other rows must be those that the tokens were trained beside.
    """
    found, vocabulary = manifest.read(file), Vocabulary(model)
    described = [vocabulary.describe(weight) for weight in vocabulary.survey.weights]
    plan = core.plan_tokens(found, described, _unwrapped(tokenizer), name, check_base)
    vocabulary.check_length(plan.loads)
    _files.load(vocabulary.survey, file, found, plan.loads)
    vocabulary.follow(plan.loads)
    _commit(tokenizer, plan.additions)
    return plan.ids


def _unwrapped(tokenizer: Any) -> Any:
    """The transformers tokenizer inside mlx-lm's wrapper."""
    return tokenizer._tokenizer if hasattr(tokenizer, "_detokenizer") else tokenizer


def _commit(tokenizer: Any, additions: core.Additions) -> None:
    """mlx-lm lists the vocabulary once, when it loads, and would print a later token as `!`."""
    inner = _unwrapped(tokenizer)
    core.commit(inner, additions)
    if inner is not tokenizer:
        old = tokenizer._detokenizer
        options = {"trim_space": old.trim_space} if hasattr(old, "trim_space") else {}
        tokenizer._detokenizer = type(old)(inner, **options)


def _plan(
    vocabulary: Vocabulary, name: str, ids: list[int], dtype: mx.Dtype | None, *, fresh: bool
) -> list[Load]:
    loads = []
    for table in vocabulary.tables:
        load, parts = core.plan_rows(table, name, ids, fresh=fresh), table.value.parts
        if dtype is not None:
            with about(table.paths[0]):
                check_dtype(dtype, parts.dtype)
                if not load.steps and parts.named()[name].dtype != dtype:
                    raise refusals.already_stored(name, parts.named()[name].dtype)
            load = load._replace(dtypes={} if dtype == parts.dtype else {name: SPELLING[dtype]})
        loads.append(load)
    vocabulary.check_length(loads)
    check_loads(vocabulary.survey, loads)
    return loads


def _initial_rows(
    vocabulary: Vocabulary, tokenizer: Any, additions: core.Additions, init: Any
) -> list[tuple[Weight, int, mx.array]]:
    """The rows that do not start as the mean: table, number within the region, and values."""
    if init is None:
        return []
    if not isinstance(init, Mapping):
        embedding = vocabulary.tables[0]
        rows = _as_rows(init, (len(additions.ids), embedding.shape[1]))
        return [(embedding.value, number, row) for number, row in enumerate(rows)]
    texts = core.initial_ids(tokenizer, additions, init)
    if any(max(ids) >= vocabulary.size for ids in texts.values()):
        raise SliceError("init has text with a token that the model has no row for. Reword it.")
    found = []
    for table in vocabulary.tables:
        parts = table.value.parts
        for number, ids in texts.items():
            wanted = mx.array(ids)
            rows = lookup(wanted, parts) if len(table.shape) == 2 else assemble(parts)[wanted]
            found.append((table.value, number, rows.astype(mx.float32).mean(0)))
    return found


def _as_rows(init: Any, shape: tuple[int, int]) -> mx.array:
    remedy = f"Give a dict of token to text, or an array of shape {shape}."
    try:
        rows = mx.array(init)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SliceError(f"init is a {type(init).__name__}. {remedy}") from error
    if rows.shape not in (shape, shape[1:], (1, shape[1])):
        raise SliceError(f"init has shape {rows.shape}. {remedy}")
    return mx.broadcast_to(rows, shape)
