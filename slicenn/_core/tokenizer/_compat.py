"""Everything that relies on the internals of transformers' tokenizers."""

from __future__ import annotations

import inspect
import json

from slicenn._core.tokenizer.aliases import Backend, Json, Tokenizer


def _plain_class(tokenizer: Tokenizer) -> type | None:
    """`TokenizersBackend`, if the tokenizer's own class adds nothing to it but a constructor."""
    for cls in type(tokenizer).__mro__:
        if cls.__name__ == "TokenizersBackend":
            return cls
        own = (value for name, value in vars(cls).items() if not name.startswith("__"))
        if any(inspect.isroutine(value) or isinstance(value, property) for value in own):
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
