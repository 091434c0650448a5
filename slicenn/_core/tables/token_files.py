"""Saving and loading files that hold tokens' strings beside their rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from slicenn._core.errors import SliceError
from slicenn._core.files import encoding, load_file, save_file
from slicenn._core.files.encoding import File
from slicenn._core.files.manifest import TOKEN_OPTIONS, Manifest, Token
from slicenn._core.model import base
from slicenn._core.model.weight import W
from slicenn._core.partition import REST
from slicenn._core.tables.add import adding_tokens
from slicenn._core.tables.token_plan import plan_tokens, row_regions
from slicenn._core.tables.vocabulary import Vocabulary
from slicenn._core.tokenizer.additions import vocabulary_of
from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn._core.tokenizer.subwords import has_subwords, subwords_of


def with_tokens(tokenizer: Tokenizer, manifest: Manifest) -> Manifest:
    """A file's metadata, with the tokens, added or learned, whose rows the file holds."""
    vocabulary = vocabulary_of(tokenizer)
    last, saved_ids, in_regions = max(vocabulary.values()), set[int](), set[int]()
    added, base_rows = tokenizer.added_tokens_decoder, last + 1
    for entry in manifest.weights:
        if entry.token_axis is None:
            continue
        regions = {name: ids.tolist() for name, ids in row_regions(entry).items()}
        ids = [i for name, region_ids in regions.items() if name in entry.saved for i in region_ids]
        if ids and min(ids) > last:
            raise SliceError(
                f"{entry.paths[0]}: the tokenizer has no token for its saved rows. Pass the "
                "tokenizer that they were added to, or use save_regions()."
            )
        saved_ids.update(ids)
        in_regions.update(*regions.values())
        axis = entry.token_axis
        merged = range((entry.resized_from or entry.base)[axis], entry.base[axis])
        in_regions.update(merged)
        saved_ids.update(merged)
        if REST in entry.saved:  # tokens may also have been merged into spare rows
            saved_ids.update(token_id for token_id in added if token_id < merged.stop)
        base_rows = min(base_rows, merged.start)
    tokens = [
        Token(token_id, token.content, **{key: getattr(token, key) for key in TOKEN_OPTIONS})
        for token_id, token in added.items()
        if token_id in saved_ids
    ]
    # The base's tokens come first, so learned ones follow the last id that is in no region.
    subword_tokens = {
        token_id: content for content, token_id in vocabulary.items() if token_id not in added
    }
    end = max(subword_tokens.keys() - in_regions, default=-1)
    learned = [token_id for token_id in saved_ids if token_id > end and token_id in subword_tokens]
    if learned and has_subwords(tokenizer):
        subwords = subwords_of(tokenizer)
        for token_id in learned:
            if (token := subwords.existing_token(subword_tokens[token_id])) is not None:
                tokens.append(Token(token_id, token.content, parts=token.parts, score=token.score))
    stock = (
        i
        for i in vocabulary.values()
        if i < base_rows and i not in in_regions and i not in saved_ids
    )
    return replace(
        manifest,
        tokens=tuple(sorted(tokens, key=lambda token: token.id)),
        base_tokens=max(stock, default=-1) + 1,
    )


def save_tokens(
    vocabulary: Vocabulary[W], tokenizer: Tokenizer, file: File, selectors: Sequence[str]
) -> None:
    if all(t.split is None and base.shape_of(t.weight) == t.shape for t in vocabulary.tables):
        raise SliceError(
            f"{vocabulary.tables[0].paths[0]}: it has no regions, so the file would hold no "
            "tokens. Save after add_tokens() and before merge(), or use save_regions()."
        )
    save_file.save(vocabulary.editor, file, selectors, token_metadata(vocabulary, tokenizer))


def token_metadata(vocabulary: Vocabulary[W], tokenizer: Tokenizer) -> save_file.TokenMetadata:
    """What adds the tables' roles to a file, and the tokens of their rows."""
    return save_file.TokenMetadata(vocabulary.describe, functools.partial(with_tokens, tokenizer))


def load_tokens(
    vocabulary: Vocabulary[W],
    tokenizer: Tokenizer,
    file: File,
    name: str | None,
    check_base: bool,
    manifest: Manifest | None = None,
) -> list[int]:
    """Load a token file. Pass its `manifest`, or a part of that, if it is read already."""
    file = encoding.regions_file(file)
    manifest = encoding.read(file) if manifest is None else manifest
    plan, additions, ids = plan_tokens(vocabulary, tokenizer, manifest, name, check_base)
    adding = adding_tokens(vocabulary, tokenizer, additions, plan.edits)
    load_file.load(
        vocabulary.editor, file, manifest, plan, check_base=check_base, while_editing=adding
    )
    return ids
