"""A folder's chat template, special tokens and end tokens, for another model and tokenizer."""

from __future__ import annotations

from slicenn._core.folders.description import Description
from slicenn._core.tokenizer._compat import list_as_special
from slicenn._core.tokenizer.aliases import Json, Tokenizer


def as_ids(value: object) -> list[int]:
    """A config's `eos_token_id`, which may be None, one id or several, as a list."""
    listed = value if isinstance(value, list | tuple | set) else [value]
    return [number for number in listed if isinstance(number, int)]


def restore(saved: Tokenizer, description: Description, tokenizer: Tokenizer) -> tuple[Json, Json]:
    """Give `tokenizer` the chat template and special tokens of a folder's tokenizer, `saved`.

    Returns the start, end and padding ids that the folder changes in the config and in the
    generation config, as `tokenizer` numbers those tokens.
    """
    if saved.chat_template is not None:
        tokenizer.chat_template = saved.chat_template
    vocabulary = tokenizer.get_vocab()
    for role, token in saved.special_tokens_map.items():
        if isinstance(token, str) and token in vocabulary:
            setattr(tokenizer, role, token)
    already = set(tokenizer.all_special_tokens)
    if unlisted := [t for t in saved.all_special_tokens if t in vocabulary and t not in already]:
        list_as_special(tokenizer, unlisted)

    def translated(settings: Json) -> Json:
        result = {}
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            tokens = saved.convert_ids_to_tokens(as_ids(settings.get(name)))
            if ids := [vocabulary[token] for token in tokens if token in vocabulary]:
                result[name] = ids if isinstance(settings[name], list) else ids[0]
        return result

    return translated(description.config), translated(description.generation_config)
