"""The internals of tokenizers that must change when their tokens get new ids."""

from __future__ import annotations

import json
from collections.abc import Mapping

from slicenn._core.tokenizer.aliases import Backend, Json, Tokenizer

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
    own = vars(tokenizer)
    for name, value in list(own.items()):
        if name in _IDS:
            own[name] = new_ids.get(value, value)
        elif name in _LISTS:
            own[name] = [new_ids.get(old, old) for old in value]
        elif name in _TO_IDS:
            own[name] = {token: new_ids[old] for token, old in value.items() if old in new_ids}
        elif name in _FROM_IDS:
            own[name] = {new_ids[old]: token for old, token in value.items() if old in new_ids}
    if hasattr(tokenizer, "timestamp_ids"):  # Whisper's
        tokenizer.timestamp_ids.cache_clear()
    # transformers 4 would save the old sentencepiece file too, and some classes would open that.
    if "vocab_file" in own:
        tokenizer.vocab_file = None
    if hasattr(tokenizer, "slow_tokenizer_class") and tokenizer.init_kwargs.pop("from_slow", None):
        tokenizer.init_kwargs.pop("add_prefix_space", None)
