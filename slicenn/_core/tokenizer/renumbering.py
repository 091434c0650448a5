"""Giving a tokenizer's tokens new ids, and removing those that get none."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from slicenn._core.errors import SliceError, listing
from slicenn._core.tokenizer import _compat
from slicenn._core.tokenizer.aliases import Json, Tokenizer
from slicenn._core.tokenizer.llama_cpp import remember_stock
from slicenn._core.tokenizer.subwords import backend_from, check_changeable, has_subwords, kind_of


def state_of(tokenizer: Tokenizer) -> Json:
    """The contents of the tokenizer's tokenizer.json. One that cannot be trimmed is refused."""
    check_changeable(tokenizer)
    kind = kind_of(tokenizer)
    if has_subwords(tokenizer):
        try:
            return json.loads(tokenizer.backend_tokenizer.to_str())
        except Exception:  # tokenizers raises nothing more specific for a step of the user's own
            kind = "partly written in Python"
    raise SliceError(
        f"only BPE, WordPiece and Unigram tokenizers of the tokenizers library can be trimmed, and "
        f"this {type(tokenizer).__name__} is {kind}."
    )


def model_tokens(model: Json) -> dict[int, str]:
    """The tokens of a BPE, WordPiece or Unigram model, by id."""
    if model["type"] == "Unigram":
        return {token_id: token for token_id, (token, _) in enumerate(model["vocab"])}
    return {token_id: token for token, token_id in model["vocab"].items()}


def listed_ids(state: Json) -> set[int]:
    """The ids of the added tokens, the unknown token, and those that pad or frame a text."""
    model, ids = state["model"], set[int]()
    _with_listed_ids(state, ids.add)
    unknown = model["unk_id"] if "unk_id" in model else model["vocab"].get(model["unk_token"])
    return ids if unknown is None else ids | {unknown}


def renumbered(state: Json, new_ids: Mapping[int, int]) -> Json:
    """The tokenizer's JSON with only the tokens that have a new id, and the merges among them."""
    model = dict(state["model"])
    if model["type"] == "Unigram":
        model["vocab"] = [entry for old, entry in enumerate(model["vocab"]) if old in new_ids]
        model["unk_id"] = new_ids.get(model["unk_id"])
    else:
        model["vocab"] = {t: new_ids[old] for t, old in model["vocab"].items() if old in new_ids}
    if model["type"] == "BPE":
        prefix = model["continuing_subword_prefix"] or ""
        model["merges"] = [
            (left, right)
            for left, right in model["merges"]
            if left + right.removeprefix(prefix) in model["vocab"]
        ]
    result = _with_listed_ids(state, new_ids.__getitem__) | {"model": model}
    _check_added_ids(result)
    return result


def commit(tokenizer: Tokenizer, state: Json, new_ids: Mapping[int, int]) -> None:
    """Give the live tokenizer the result of `renumbered`."""
    from tokenizers import models

    remember_stock(tokenizer)
    backend, model = tokenizer.backend_tokenizer, state["model"]
    splits_special = backend.encode_special_tokens
    _compat.load_in_place(backend, state)
    backend.encode_special_tokens = splits_special  # the JSON does not hold it
    if model["type"] == "Unigram":
        # tokenizers reads a score from JSON a bit off at times, which may turn a tie.
        pieces = [(token, score) for token, score in model["vocab"]]
        backend.model = models.Unigram(pieces, model["unk_id"], model["byte_fallback"])
    _compat.follow_new_ids(tokenizer, new_ids)


def _check_added_ids(state: Json) -> None:
    """tokenizers numbers added tokens by counting, whatever ids the JSON gives them."""
    backend = backend_from(state)
    moved = [
        t["content"] for t in state["added_tokens"] if backend.token_to_id(t["content"]) != t["id"]
    ]
    if moved:
        raise SliceError(
            f"an id before {listing(moved, 1)} must stay but has no token, and a tokenizer cannot "
            "skip it. Take that id out of the config and of keep."
        )


def _with_listed_ids(state: Json, new_id: Callable[[int], object]) -> Json:
    """The JSON with `new_id` applied to each id that lies outside the model."""
    padding = state["padding"]
    return state | {
        "added_tokens": [token | {"id": new_id(token["id"])} for token in state["added_tokens"]],
        "padding": padding and padding | {"pad_id": new_id(padding["pad_id"])},
        "post_processor": _post_processor(state["post_processor"], new_id),
    }


def _post_processor(step: Json | None, new_id: Callable[[int], object]) -> Json | None:
    if step is None:
        return None
    changes: dict[str, Any] = {
        name: (step[name][0], new_id(step[name][1])) for name in ("cls", "sep") if name in step
    }
    if "processors" in step:
        changes["processors"] = [_post_processor(inner, new_id) for inner in step["processors"]]
    if "special_tokens" in step:
        changes["special_tokens"] = {
            name: token | {"ids": list(map(new_id, token["ids"]))}
            for name, token in step["special_tokens"].items()
        }
    return step | changes
