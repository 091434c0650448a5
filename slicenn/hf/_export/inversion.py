"""To and from textual inversions: files that hold the embeddings of one concept under its token.

A concept of several vectors has the tokens `<cat>`, `<cat>_1`, `<cat>_2` and so on.
"""

from __future__ import annotations

import os
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from slicenn._core.errors import SliceError, listing
from slicenn._core.files.encoding import File, as_path
from slicenn._core.files.scratch import replace_file
from slicenn._core.model.difference import from_record
from slicenn._core.model.weight import Leaf
from slicenn._core.partition import REST
from slicenn._core.tables.rows import token_regions
from slicenn._core.tokenizer.additions import vocabulary_of
from slicenn.hf._model.tables import Vocabulary
from slicenn.torch._compat.distributed import on_first_rank

# Other tools use these keys, one for each text encoder, and take the token from the file's name.
_NAMELESS = frozenset({"emb_params", "clip_l", "clip_g"})


def export_textual_inversion(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase, file: File
) -> None:
    """Write a text encoder's added token as a file for diffusers' `load_textual_inversion`.

    ```py
    add_tokens(pipe.text_encoder, pipe.tokenizer, ["<cat>"], init={"<cat>": "toy"})
    export_textual_inversion(pipe.text_encoder, pipe.tokenizer, "cat.safetensors")
    ```

    diffusers refuses a file from `save_tokens`, so use this for it.

    Args:
        model: Nothing but the token's row may train, or have been trained.
        tokenizer: It has one added token with a row in a region. For several vectors, it has
            `<cat>`, `<cat>_1`, `<cat>_2` and so on.
        file: Its name ends in `.safetensors`, by which diffusers knows the format.

    Raises:
        SliceError: If the model has no such token, has several concepts, or has trained anything
            else; or if the file has another suffix, or its folder is missing.
    """
    target = as_path(file)
    if target.suffix != ".safetensors":
        raise SliceError(f"{file}: diffusers goes by the suffix. End the name in .safetensors.")
    vocabulary_of(tokenizer)
    vocabulary, added = Vocabulary(model, tokenizer), tokenizer.added_tokens_decoder
    table, editor = vocabulary.tables[0], vocabulary.editor
    rows: dict[str, Tensor] = {}
    held = set()
    for name, ids in token_regions(table).items():
        if all(i in added for i in ids.tolist()):
            held.add(leaf := Leaf(table.weight, name))
            contents = [added[i].content for i in ids.tolist()]
            rows |= dict(zip(contents, editor.values_to_save(leaf).cpu(), strict=True))
    if not rows:
        raise SliceError(
            f"{table.paths[0]}: no added token has its row in a region. Export after add_tokens() "
            "and before merge(), with the tokenizer that got the token."
        )
    tokens = _tokens(min(rows, key=len), len(rows))
    if set(tokens) != set(rows):
        raise SliceError(
            f"a textual inversion holds one concept, and the model has {listing(rows)}. Name its "
            f"vectors {listing(tokens, 3)}, or use save_tokens()."
        )
    for other in from_record(editor.index).leaves:
        matters = other.region == REST or (other.region and other.array.requires_grad)
        if matters and other not in held:
            raise SliceError(
                f"{other.address}: it trains, or has changed, and a textual inversion holds "
                "only added rows of the embedding. Freeze it before training, or use "
                "save_tokens()."
            )
    tensors = {tokens[0]: torch.stack([rows[token] for token in tokens])}
    on_first_rank(
        model, lambda: replace_file(target, lambda path: safetensors.torch.save_file(tensors, path))
    )


def read_concept(file: File, width: int) -> tuple[list[str], Tensor] | None:
    """The tokens and rows of a textual inversion; None for any other file."""
    if not isinstance(file, str | os.PathLike) or not Path(file).is_file():
        return None
    try:
        with safe_open(file, framework="pt") as opened:
            keys = list(opened.keys())
            named = len(keys) == 1 and keys[0].rpartition(".")[2] not in ("weight", "bias")
            nameless = bool(keys) and _NAMELESS.issuperset(keys)
            if "slicenn" in (opened.metadata() or {}) or not (named or nameless):
                return None
            tensors = [opened.get_tensor(key) for key in keys]
    except SafetensorError:
        return None  # the reader of token files says what is wrong with it
    for rows in tensors:
        if rows.dim() in (1, 2) and rows.shape[-1] == width and rows.is_floating_point():
            rows = rows.reshape(-1, width)
            return _tokens(Path(file).stem if nameless else keys[0], len(rows)), rows
    raise SliceError(
        f"{file}: it holds {tensors[0].dtype} of shape {tuple(tensors[0].shape)}, not embeddings "
        f"of width {width}. Load it into the text encoder that it was trained on."
    )


def _tokens(first: str, count: int) -> list[str]:
    return [f"{first}_{number}" if number else first for number in range(count)]
