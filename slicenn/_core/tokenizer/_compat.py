"""Everything that relies on the internals of transformers' tokenizers."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping

from slicenn._core.tokenizer.aliases import Backend, Json, Tokenizer


def _plain_class(tokenizer: Tokenizer) -> type | None:
    """`TokenizersBackend`, if the tokenizer's own class adds nothing to it but a constructor."""
    for cls in type(tokenizer).__mro__:
        if cls.__name__ == "TokenizersBackend":
            return cls
        members = (value for name, value in vars(cls).items() if not name.startswith("__"))
        if any(inspect.isroutine(value) or isinstance(value, property) for value in members):
            break
    return None


def can_save_decoder(tokenizer: Tokenizer) -> bool:
    """Whether a changed decoder can be made to survive `save_pretrained` and `from_pretrained`.

    transformers 4 has no `TokenizersBackend`, and there every class reads the file's decoder.
    """
    rebuilds = any(cls.__name__ == "TokenizersBackend" for cls in type(tokenizer).__mro__)
    return not rebuilds or _plain_class(tokenizer) is not None


def make_decoder_savable(tokenizer: Tokenizer) -> None:
    """Have a saved tokenizer open with the decoder that it has now.

    `save_pretrained` records the class, and one such as `GPT2Tokenizer` builds its decoder anew
    instead of reading the file's.
    """
    plain = _plain_class(tokenizer)
    if plain is not None:
        tokenizer.model_input_names = list(tokenizer.model_input_names)
        tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names
        tokenizer.init_kwargs["padding_side"] = tokenizer.padding_side
        tokenizer.__class__ = plain


def list_as_special(tokenizer: Tokenizer, contents: list[str]) -> None:
    """Add tokens to `all_special_tokens`. transformers 4 has another name for that list."""
    is_list = isinstance(tokenizer.extra_special_tokens, list)
    name = "extra_special_tokens" if is_list else "additional_special_tokens"
    listed = getattr(tokenizer, name)
    # Whisper's tokenizer counts its timestamps from whichever special token is listed last.
    at = len(listed) - hasattr(tokenizer, "timestamp_ids")
    setattr(tokenizer, name, [*listed[:at], *contents, *listed[at:]])


def decoder_steps(backend: Backend) -> list[Json]:
    """The decoder's steps, from its pickled state. `to_str` would write the vocabulary too."""
    if backend.decoder is None:
        return []
    state = json.loads(backend.decoder.__getstate__())
    return state.get("decoders", [state])


# The attributes in which translation tokenizers, such as mBART's and NLLB's, keep copies of ids.
_IDS = ("cur_lang_code", "cur_lang_code_id")
_LISTS = ("prefix_tokens", "suffix_tokens")
_TO_IDS = ("lang_code_to_id", "fairseq_tokens_to_ids")
_FROM_IDS = ("id_to_lang_code", "fairseq_ids_to_tokens")


def load_in_place(backend: Backend, state: Json) -> None:
    """Replace all of a Rust tokenizer, as unpickling does. Nothing else removes an added token."""
    backend.__setstate__(json.dumps(state).encode())


def follow_new_ids(tokenizer: Tokenizer, new_ids: Mapping[int, int]) -> None:
    """Update what transformers keeps beside the Rust tokenizer, which has new ids."""
    attributes = vars(tokenizer)
    for name, value in list(attributes.items()):
        if name in _IDS:
            attributes[name] = new_ids.get(value, value)
        elif name in _LISTS:
            attributes[name] = [new_ids.get(old, old) for old in value]
        elif name in _TO_IDS:
            attributes[name] = {
                token: new_ids[old] for token, old in value.items() if old in new_ids
            }
        elif name in _FROM_IDS:
            attributes[name] = {
                new_ids[old]: token for old, token in value.items() if old in new_ids
            }
    if hasattr(tokenizer, "timestamp_ids"):  # Whisper's
        tokenizer.timestamp_ids.cache_clear()
    # transformers 4 would save the old sentencepiece file too, and some classes would open that.
    if "vocab_file" in attributes:
        tokenizer.vocab_file = None
    if hasattr(tokenizer, "slow_tokenizer_class") and tokenizer.init_kwargs.pop("from_slow", None):
        tokenizer.init_kwargs.pop("add_prefix_space", None)
