"""Adding tokens to an mlx-lm model, and saving and loading them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import about
from slicenn._core.files.encoding import File, as_path
from slicenn._core.folders import hub, special_tokens
from slicenn._core.index import Array, IndexLike
from slicenn._core.tables import add, token_files
from slicenn.mlx._compat.internals import inner_tokenizer, refresh_detokenizer
from slicenn.mlx.lm._load_folder import load_tokenizer
from slicenn.mlx.lm._tables import Vocabulary

if TYPE_CHECKING:
    from mlx_lm.tokenizer_utils import TokenizerWrapper
    from transformers import AddedToken, PreTrainedTokenizerBase


def add_tokens(
    model: nn.Module,
    tokenizer: TokenizerWrapper | PreTrainedTokenizerBase,
    tokens: Sequence[str | AddedToken],
    *,
    name: str = "new",
    init: Literal["pieces"] | Mapping[str, str] | Array | None = None,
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
        tokens: Strings or `AddedToken`s. One that already has a row is refused.
        name: Of the region. Each later call needs a name of its own.
        init: `"pieces"`, to average the rows that spelled each token before; token to a text, whose
            rows are averaged; or an array with an embedding for each token. Rows that it does not
            give start as the mean of their table.
        dtype: To store the rows in. Half-precision models get fp32 unless this says otherwise.

    Raises:
        SliceError: If a token is known, empty or listed twice, would not encode to its id and
            decode back, or would take a word from an old id; if the name is taken or `init` does
            not fit; or if the model's tables cannot be found or cannot grow.
    """
    vocabulary = Vocabulary(model)
    with vocabulary.editor.rollback.on_error():
        ids = add.add_tokens(vocabulary, inner_tokenizer(tokenizer), tokens, name, init, dtype)
    refresh_detokenizer(tokenizer)
    return ids


def extend_vocabulary(
    model: nn.Module,
    tokenizer: TokenizerWrapper | PreTrainedTokenizerBase,
    texts: Iterable[str],
    count: int,
    *,
    name: str = "new",
    dtype: mx.Dtype | None = None,
    for_gguf: bool = True,
) -> list[int]:
    """Learn more tokens from some texts, and give them rows that train.

    ```py
    with open("german.txt", encoding="utf-8") as lines:
        extend_vocabulary(model, tokenizer, lines, 1000)
    train_only(model, "new")
    ```

    It learns the same tokens as `slicenn.hf` does, and leaves old ids and merges alone. The rows
    start from their old pieces, and are floats even in a quantized model.

    Args:
        model: Changed in place.
        tokenizer: A BPE, WordPiece or Unigram tokenizer. Changed in place.
        texts: Strings, such as a file's lines. They are read once, and in composed form (NFC).
        count: How many tokens to add. It warns if the texts give fewer.
        name: The region's name.
        dtype: How the rows are stored. The default is fp32 in a half-precision model.
        for_gguf: Whether to leave out the few merges after which llama.cpp's converter would not
            recognize a byte-level tokenizer. They matter most for Khmer.

    Returns:
        The new ids, the most frequent token first.

    Raises:
        SliceError: If the tokenizer is of another kind; if `texts` are empty, are the names of
            files or give no token; if `count` is below one or the name is taken; or if the
            model's tables cannot be found or cannot grow.
    """
    vocabulary, inner = Vocabulary(model), inner_tokenizer(tokenizer)
    with vocabulary.editor.rollback.on_error():
        ids = add.extend_vocabulary(vocabulary, inner, texts, count, name, dtype, for_gguf)
    refresh_detokenizer(tokenizer)
    return ids


def split_tokens(
    model: nn.Module,
    tokens: IndexLike | Sequence[str],
    *,
    tokenizer: TokenizerWrapper | PreTrainedTokenizerBase | None = None,
    name: str = "tokens",
    init: Literal["mean", "pieces"] | Mapping[str, str] | Array | None = None,
    dtype: mx.Dtype | None = None,
) -> list[int]:
    """Make the rows of existing tokens a trainable region, and return their ids.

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
        tokens: Ids, as a list, range or array, or else strings that are one token each. The region
            has its rows in this order.
        tokenizer: To read strings with, here or in `init`.
        name: Of the region, which is trainable. Nothing is frozen.
        init: To start the rows afresh: `"mean"` for the mean of the trained rows, which repairs
            untrained tokens, or anything that `add_tokens` takes. Rows that it does not give keep
            their values, and `unload` brings all the old ones back.
        dtype: To store the rows in. Half-precision models get fp32 unless this says otherwise.

    Raises:
        SliceError: If a token is unknown, listed twice or in another region, the name is taken,
            or `init` does not fit.
    """
    vocabulary = Vocabulary(model)
    inner = None if tokenizer is None else inner_tokenizer(tokenizer)
    with vocabulary.editor.rollback.on_error():
        return add.split_tokens(vocabulary, inner, tokens, name, init, dtype)


def save_tokens(
    model: nn.Module,
    tokenizer: TokenizerWrapper | PreTrainedTokenizerBase,
    file: File,
    *selectors: str,
) -> None:
    """Write a `save_regions` file that also says which strings the added rows belong to.

    ```py
    add_tokens(model, tokenizer, ["<plural>"])
    ...  # train
    save_tokens(model, tokenizer, "plural.safetensors")
    ```

    Without selectors it holds every region, and whatever else differs from the base.

    Raises:
        SliceError: If the tables have no regions, or the tokenizer lacks their tokens. Also where
            `save_regions` does.
    """
    token_files.save_tokens(Vocabulary(model), inner_tokenizer(tokenizer), file, selectors)


def load_tokens(
    model: nn.Module,
    tokenizer: TokenizerWrapper | PreTrainedTokenizerBase,
    file: File,
    *,
    name: str | None = None,
    check_base: bool = True,
) -> list[int]:
    """Add a file's tokens and their rows to a stock model and tokenizer, and return their ids.

    ```py
    model, tokenizer = mlx_lm.load(name)
    ids = load_tokens(model, tokenizer, "plural.safetensors")
    ```

    The file may come from transformers, and the model may be a quantized form of its base: the
    rows stay floats. A token that the tokenizer lacks gets the next free id.

    Args:
        model: From `mlx_lm.load`. Changed in place, once the whole file has been checked.
        tokenizer: Changed in place.
        file: Written by `save_tokens`, here or in `slicenn.hf`. A folder from `save` also restores
            the chat template, special tokens and end tokens.
        name: A new name for the region, to keep it apart from another file's.
        check_base: Whether the other rows must be those that the tokens were trained beside.

    Raises:
        SliceError: If the file has no tokens, is damaged, or does not fit the model's shapes,
            regions or base values.
    """
    vocabulary, inner = Vocabulary(model), inner_tokenizer(tokenizer)
    saved = hub.open_saved(file, {}) if as_path(file).is_dir() else None
    with about(str(file)):
        saved_tokenizer = None if saved is None else load_tokenizer(saved, [], {})
    with vocabulary.editor.rollback.on_error():
        ids = token_files.load_tokens(vocabulary, inner, file, name, check_base)
    if saved is not None and saved_tokenizer is not None:
        _, changed = special_tokens.restore(
            inner_tokenizer(saved_tokenizer), saved.description, inner
        )
        if inner is not tokenizer:  # mlx-lm's wrapper has its own record of both
            ends = special_tokens.as_ids(changed.get("eos_token_id", tokenizer.eos_token_ids))
            tokenizer.eos_token_ids = {*ends, *special_tokens.as_ids(inner.eos_token_id)}
            tokenizer.has_chat_template |= inner.chat_template is not None
    refresh_detokenizer(tokenizer)
    return ids
