"""Adding, splitting and finding a transformers model's tokens, and saving and loading them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import torch
from torch import nn
from transformers import AddedToken, PreTrainedTokenizerBase

from slicenn._core.errors import about
from slicenn._core.files import encoding
from slicenn._core.files.encoding import File, as_path
from slicenn._core.folders import hub, special_tokens
from slicenn._core.region import Array, IndexLike
from slicenn._core.tables import add, token_files
from slicenn._core.tokenizer.additions import vocabulary_of
from slicenn.hf._export.inversion import read_concept
from slicenn.hf._folders.load_folder import (
    load_processor,
    stop_at_new_end_token,
    with_adapters,
    without_adapters,
)
from slicenn.hf._folders.save_folder import tokenizer_in
from slicenn.hf._model.adapters import adapter_holder
from slicenn.hf._model.settings import pretrained_path
from slicenn.hf._model.tables import Vocabulary


def add_tokens(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    tokens: Sequence[str | AddedToken],
    *,
    name: str = "new",
    init: Literal["pieces"] | Mapping[str, str] | Array | None = None,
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
        tokens: Strings or `AddedToken`s: new ones, or those of the tokenizer's that have no row.
        name: The region's name. Adding more tokens later needs another.
        init: `"pieces"`, for the mean of the rows that spelled each token before; a dict of token
            to text, whose rows are averaged; or a tensor with a row of the input embedding for
            each token. Any other row starts as its table's mean.
        dtype: How the rows are stored. The default is fp32 in a half-precision model.

    Returns:
        The tokens' ids, in the order given.

    Raises:
        SliceError: If a token is known, empty or listed twice, would not encode to its id and
            decode back, or would take a word from an old id; if the name is taken or `init` does
            not fit; or if the model's tables cannot be found or cannot grow.
    """
    with _inference_mode_of(model):
        return add.add_tokens(Vocabulary(model, tokenizer), tokenizer, tokens, name, init, dtype)


def extend_vocabulary(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    texts: Iterable[str],
    count: int,
    *,
    name: str = "new",
    dtype: torch.dtype | None = None,
    for_gguf: bool = True,
) -> list[int]:
    """Learn more tokens from some texts, and give them rows that train.

    ```py
    with open("german.txt", encoding="utf-8") as lines:
        extend_vocabulary(model, tokenizer, lines, 1000)
    ```

    The most frequent pairs of neighbouring pieces become tokens, and so do characters that the
    tokenizer lacks. Old ids stay, and text that holds no new token encodes as before. Each new row
    starts as the mean of its token's old pieces, in a region as from `add_tokens`; a few random
    rows stand for an unknown piece. Nothing is frozen. The model is worse on such text until
    `train_tokens` or your own loop trains the rows.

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
    with _inference_mode_of(model):
        vocabulary = Vocabulary(model, tokenizer)
        return add.extend_vocabulary(vocabulary, tokenizer, texts, count, name, dtype, for_gguf)


def split_tokens(
    model: nn.Module,
    tokens: IndexLike | Sequence[str],
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    name: str = "tokens",
    init: Literal["mean", "pieces"] | Mapping[str, str] | Array | None = None,
    dtype: torch.dtype | None = None,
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
        tokens: A list, range or array of ids, or a list of strings. The region's rows have this
            order. A string is a token as the vocabulary spells it, or text that is one token.
        tokenizer: Needed for strings, and for an `init` that reads text.
        name: The region's name.
        init: New values for the rows. `"mean"` is the mean of each table's trained rows, which
            repairs what `untrained_tokens` finds. `"pieces"`, a dict of token to text and a tensor
            are as for `add_tokens`. A row that it does not give keeps its values. `disabled` and
            `unload` go back to the values from before this call.
        dtype: How the rows are stored. The default is fp32 in a half-precision model.

    Returns:
        The ids, as a list.

    Raises:
        SliceError: If a token is unknown, listed twice or in another region, the name is taken,
            or `init` does not fit.
    """
    with _inference_mode_of(model):
        vocabulary = Vocabulary(model, tokenizer)
        return add.split_tokens(vocabulary, tokenizer, tokens, name, init, dtype)


def save_tokens(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase, file: File, *selectors: str
) -> None:
    """Save a model's regions with their tokens' strings and merges, for `load_tokens`.

    ```py
    add_tokens(model, tokenizer, ["<plural>"])
    ...  # train
    save_tokens(model, tokenizer, "plural.safetensors")
    ```

    By default the file holds every region, and all else that differs from the base. For a file of
    token rows alone, pass the region's name.

    Raises:
        SliceError: If the tables have no regions, or the tokenizer lacks their tokens. Also where
            `save_regions` does.
    """
    token_files.save_tokens(Vocabulary(model, tokenizer), tokenizer, file, selectors)


def load_tokens(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    file: File,
    *,
    name: str | None = None,
    check_base: bool = True,
) -> list[int]:
    """Turn a stock model and tokenizer into those that `save_tokens` saved.

    ```py
    model = AutoModelForCausalLM.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = load_tokens(model, tokenizer, "plural.safetensors")
    ```

    Tables are found by name or role, in any class of the checkpoint. A row goes to the id that
    its string has in this tokenizer, or else to the next free one. Everything is checked before
    the model or the tokenizer changes.

    Args:
        model: A transformers model, which may be wrapped. Changed in place.
        tokenizer: Changed in place.
        file: From `save_tokens`, of either back end, or a textual inversion as safetensors. A
            folder from `save` also restores the chat template, special tokens and end tokens,
            and gives a `SentenceTransformer` its adapters.
        name: Another name for the file's region, so that files trained apart fit in one model.
        check_base: Whether to refuse a model whose other rows are not those that were left out.

    Returns:
        The ids of the file's token rows in this model.

    Raises:
        SliceError: If the file has no tokens, is damaged, or does not fit the model's shapes,
            regions or base values.
    """
    with _inference_mode_of(model):
        vocabulary = Vocabulary(model, tokenizer)
        if as_path(file).is_dir():
            return _load_folder(vocabulary, tokenizer, file, name, check_base)
        concept = read_concept(file, vocabulary.tables[0].shape[1])
        if concept is None:
            return token_files.load_tokens(vocabulary, tokenizer, file, name, check_base)
        tokens, rows = concept
        region = "new" if name is None else name
        return add.add_tokens(vocabulary, tokenizer, tokens, region, rows, None)


def _load_folder(
    vocabulary: Vocabulary,
    tokenizer: PreTrainedTokenizerBase,
    folder: File,
    name: str | None,
    check_base: bool,
) -> list[int]:
    saved = hub.open_saved(folder, {})
    with about(str(folder)):
        saved_tokenizer = tokenizer_in(load_processor(saved, trust_remote_code=False))
    contents = encoding.read(saved.regions)
    model = vocabulary.editor.index.model
    lacks_adapters = bool(saved.description.adapters) and adapter_holder(model) is None
    if lacks_adapters:
        contents = without_adapters(contents)
    ids = token_files.load_tokens(vocabulary, tokenizer, saved.regions, name, check_base, contents)
    if saved_tokenizer is not None:
        config, generation = special_tokens.restore(saved_tokenizer, saved.description, tokenizer)
        vocabulary.base.config.update(config)
        if getattr(vocabulary.base, "generation_config", None) is not None:
            vars(vocabulary.base.generation_config).update(generation)
        stop_at_new_end_token(vocabulary.base, tokenizer)
    if lacks_adapters and pretrained_path(model):  # no loader of PEFT's takes such a model
        with_adapters(model, saved, contents)
    return ids


def _inference_mode_of(model: nn.Module) -> torch.inference_mode:
    """Enter the mode that the model was made in, so that new rows can train if the model can."""
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    return torch.inference_mode(any(parameter.is_inference() for parameter in parameters))


def untrained_tokens(model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Find the tokens whose rows pretraining never reached. It changes nothing.

    Examples:
        >>> from transformers import AutoModelForCausalLM, AutoTokenizer
        >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        >>> ids = untrained_tokens(model, tokenizer)
        >>> " TheNitrome" in map(tokenizer.decode, ids)
        True

    They are typically reserved tokens, a base model's chat markers, and bytes or words that the
    training text lacked. `split_tokens(model, ids, init="mean")` gives them a fresh start.

    A token is found if its row, in the embedding or in the head, nearly coincides with other
    rows, is near zero or the table's mean, or is still random. The rows are judged as they are
    now, so a token drops out once it has trained. A row of unclear state counts as trained: a
    random one of the usual length is found only where all trained rows resemble some other row.

    Args:
        model: A transformers model, which may be wrapped, split or quantized.
        tokenizer: The model's. Spare rows that it has no token for are left out.

    Returns:
        The ids, in ascending order.

    Raises:
        SliceError: If the model's tables cannot be found, or have no values.
    """
    ids = set(vocabulary_of(tokenizer).values())
    return [i for i in Vocabulary(model, tokenizer).untrained_ids(tokenizer) if i in ids]
