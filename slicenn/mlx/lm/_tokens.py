"""Adding tokens to an mlx-lm model, and saving and loading them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import about
from slicenn._core.files.encoding import File, as_path
from slicenn._core.folders import hub, special_tokens
from slicenn._core.region import Array, IndexLike
from slicenn._core.tables import add, token_files
from slicenn.mlx._compat.internals import inner_tokenizer, refresh_detokenizer
from slicenn.mlx.lm._folders import load_tokenizer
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

    The arguments and errors are those of `slicenn.hf.add_tokens`. The model may be quantized, and
    the tokenizer is mlx-lm's or one from transformers. `model.args.vocab_size` follows, and so does
    the detokenizer that `mlx_lm.generate` prints with.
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
    """Learn more tokens from some texts, give them rows that train, and return their ids.

    ```py
    with open("german.txt", encoding="utf-8") as lines:
        extend_vocabulary(model, tokenizer, lines, 1000)
    train_only(model, "new")
    ```

    It takes the arguments of `slicenn.hf.extend_vocabulary`, and learns the same tokens. The rows
    are floats even in a quantized model.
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

    The arguments and errors are those of `slicenn.hf.split_tokens`.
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

    The arguments, the errors and the file are those of `slicenn.hf.save_tokens`.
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

    The arguments and errors are those of `slicenn.hf.load_tokens`. The file may come from
    transformers, and the model may be a quantized form of its base: the rows stay floats.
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
