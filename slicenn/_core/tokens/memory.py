"""A model remembers the tokenizer that its tokens were added to.

A trainer that was given no tokenizer can then still save which string each new row belongs to.
"""

from __future__ import annotations

from slicenn._core.tokenizer.aliases import Tokenizer

_ATTRIBUTE = "_slicenn_tokenizer"


class _Reference:
    """Copies of the model share the tokenizer, and a pickle holds None in its place."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def __deepcopy__(self, memo: object) -> _Reference:
        return self

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


def remember_tokenizer(embedding: object, tokenizer: Tokenizer) -> None:
    vars(embedding)[_ATTRIBUTE] = _Reference(tokenizer)


def forget_tokenizer(embedding: object) -> None:
    vars(embedding).pop(_ATTRIBUTE, None)


def remembered_tokenizer(embedding: object) -> Tokenizer | None:
    reference = vars(embedding).get(_ATTRIBUTE)
    return None if reference is None else reference.tokenizer
