"""The old tokens whose rows a new token starts from."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping

from slicenn._core.errors import SliceError
from slicenn._core.tokenizer.additions import Additions
from slicenn._core.tokenizer.aliases import Backend, Tokenizer
from slicenn._core.tokenizer.subwords import Bpe, Learned, backend_from, kind_of
from slicenn._core.tokenizer.texts import encode_each

_IN_NO_TEXT = "\ufdd1"  # Unicode keeps it for a program's own use


def ids_of_descriptions(
    tokenizer: Tokenizer, additions: Additions, texts: Mapping[str, str]
) -> dict[int, list[int]]:
    """By a new token's id, the ids of the text that describes it."""
    numbers = dict(zip(map(str, additions.tokens), additions.ids, strict=True))
    described = {}
    for token, text in texts.items():
        if str(token) not in numbers:
            raise SliceError(f"init names {token!r}, which is not being added. Leave it out.")
        ids = tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else []
        if not ids:
            raise SliceError(
                f"init gives {text!r} for {token!r}. Give some text that describes it."
            )
        described[numbers[str(token)]] = ids
    return described


def ids_of_old_spelling(
    tokenizer: Tokenizer, additions: Additions, size: int
) -> dict[int, list[int]]:
    """By a new token's id, the ids that spelled its text before. Only `size` ids have rows."""
    first, vocabulary = min(size, *additions.ids), tokenizer.get_vocab()
    if not hasattr(tokenizer, "backend_tokenizer"):
        texts = {number: str(t) for number, t in zip(additions.ids, additions.tokens, strict=True)}
        return {n: _old_ids_in_slow_tokenizer(tokenizer, text, first) for n, text in texts.items()}
    before = backend_without(tokenizer, (n for n in vocabulary.values() if n >= first))
    added = tokenizer.get_added_vocab()
    merges = dict(Bpe(tokenizer).merges) if kind_of(tokenizer) == "BPE" else {}
    merges |= {t.content: t.parts for t in additions.tokens if isinstance(t, Learned)}
    spellings: dict[int, list[int]] = {}
    for number, token in zip(additions.ids, additions.tokens, strict=True):
        content = str(token)
        if isinstance(token, Learned) or (content in vocabulary and content not in added):
            spellings[number], pending = [], [content]
            while pending:
                piece = pending.pop()
                if vocabulary.get(piece, first) < first:
                    spellings[number].append(vocabulary[piece])
                elif merges.get(piece):
                    pending += merges[piece]
                else:
                    spellings[number] += [t.id for t in before.model.tokenize(piece)]
        else:
            spellings[number] = before.encode(content, add_special_tokens=False).ids
    return spellings


def _old_ids_in_slow_tokenizer(tokenizer: Tokenizer, text: str, first: int) -> list[int]:
    """The ids below `first` that spell `text`, in a tokenizer that is written in Python.

    Such a tokenizer cannot forget an added token, but does not find it in two halves.
    """
    ids = encode_each(tokenizer, [text])[0]
    if max(ids, default=0) >= first:
        ids = [i for half in encode_each(tokenizer, [text[:-1], text[-1]]) for i in half]
    return [number for number in ids if number < first]


def backend_without(tokenizer: Tokenizer, ids: Iterable[int]) -> Backend:
    """A copy of a fast tokenizer's back end that never splits a text into these tokens.

    They may be learned, added or the base's own. All other tokens keep their ids, and the unknown
    token stays in any case. The copy does not pad, truncate or drop merges at random.
    """
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    model, removed = state["model"], set(ids) - {tokenizer.unk_token_id}

    # The library numbers tokens by their position, so a removed one is renamed and not deleted.
    def renamed(content: str, number: int) -> str:
        return f"{_IN_NO_TEXT}{number}" if number in removed else content

    if isinstance(model["vocab"], list):
        model["vocab"] = [(renamed(t, n), score) for n, (t, score) in enumerate(model["vocab"])]
    else:
        model["vocab"] = {renamed(t, n): n for t, n in model["vocab"].items()}
    if "merges" in model:
        kept, prefix = model["vocab"], model["continuing_subword_prefix"] or ""
        model["merges"] = [
            (a, b)
            for a, b in model["merges"]
            if a in kept and b in kept and a + b[len(prefix) :] in kept
        ]
        model["dropout"] = None
    for token in state["added_tokens"]:
        if token["id"] in removed:
            token.update(content=renamed(token["content"], token["id"]), normalized=False)
    return backend_from(state | {"padding": None, "truncation": None})
