"""Models that give some ranges of ids a meaning: the settings to change for them, or a warning."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from slicenn._core.errors import listing
from slicenn._core.tokenizer.additions import Additions
from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn.torch._compat.configs import NAMES_AN_ID

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

# These pool at the largest id if `eos_token_id` is 2, and else at the first such id.
_POOL_BY_CONFIG = ("clip_text_model", "clipseg_text_model", "groupvit_text_model")
_LARGEST = 2
_POOLS = (
    "pools its text at the largest id, which is now a new token and not the end of the text. "
    "Pool last_hidden_state at the end token yourself"
)
# By model type, what no config field puts right.
_MISREADINGS = {
    "owlvit_text_model": _POOLS,
    "owlv2_text_model": _POOLS,
    "xclip_text_model": _POOLS,
    "sam3_lite_text_text_model": _POOLS,
    "gemma3n": (
        "takes every id after its text vocabulary for an image or a sound, and ignores its row. "
        "Use the text model alone, or train unused tokens with split_tokens()"
    ),
}
_TIMESTAMPS = (
    "takes every id after <|notimestamps|> for a timestamp when it generates or splits segments, "
    "and so would {tokens}. Use such tokens only in a prompt, or train existing ones with "
    "split_tokens()"
)
_FIXED_LANGUAGES = (
    "has a fixed list of languages in transformers, so set_prefix_tokens() cannot name {tokens}, "
    "and decoding with timestamps takes it for one. Train a listed language that you do not need "
    "in its place, as with split_tokens(model, ['<|haw|>'], tokenizer=tokenizer)"
)
_LANGUAGE = re.compile(r"<\|[a-z]{2,3}([-_]\w+)?\|>")


def misreading_warnings(
    models: Sequence[PreTrainedModel], tokenizer: Tokenizer, additions: Additions
) -> list[str]:
    """A warning for each kind of model that would misread the new ids."""
    if not additions.ids:
        return []
    found = {}
    for model in models:
        kind = model.config.model_type
        if kind in _MISREADINGS:
            found[_MISREADINGS[kind]] = kind
        elif _pools_at_largest(model) and _end_token_id(tokenizer) is None:
            found[f"{_POOLS}, or first set the tokenizer's eos_token"] = kind
        elif kind == "whisper":
            tokens = list(map(str, additions.tokens))
            if languages := [token for token in tokens if _LANGUAGE.fullmatch(token)]:
                found[_FIXED_LANGUAGES.format(tokens=listing(languages, 3))] = kind
            if others := [token for token in tokens if token not in languages]:
                found[_TIMESTAMPS.format(tokens=listing(others, 3))] = kind
    return [f"a {kind} model {what}." for what, kind in found.items()]


def reserved_id_warnings(
    configs: Iterable[PretrainedConfig], additions: Additions, skipped: range
) -> list[str]:
    """A warning for each new token whose id the config reserves, as for an image's placeholder."""
    missing = set(map(str, additions.missing))
    tokens = dict(zip(additions.ids, map(str, additions.tokens), strict=True))
    return list(
        {
            f"{tokens[value]!r} gets id {value}, which the model takes for its {name}. Unless that "
            f"is meant, first add a token for it, such as '<{name.partition('_')[0]}>'.": None
            for config in configs
            for name, value in vars(config).items()
            if name.endswith(NAMES_AN_ID)
            and type(value) is int
            and value not in skipped
            and tokens.get(value) in missing
            and name.partition("_")[0] not in tokens[value].lower()
        }
    )


def update_id_settings(
    models: Sequence[PreTrainedModel], tokenizer: Tokenizer, additions: Additions
) -> None:
    """Change the settings by which CLIP, Inkling and Whisper would misread the new ids."""
    end = _end_token_id(tokenizer) if additions.ids else None
    # One text model may lie within another, and share its config.
    for model in [model for model in models if end is not None and _pools_at_largest(model)]:
        for holder in [model.config, *model.modules()]:
            if vars(holder).get("eos_token_id") == _LARGEST:
                holder.eos_token_id = end
    for model in models:
        # Inkling cuts its logits off after the tokens that it knows of.
        if getattr(model.config, "unpadded_vocab_size", None) is not None and additions.ids:
            known = model.config.unpadded_vocab_size
            model.config.unpadded_vocab_size = max(known, max(additions.ids) + 1)
        languages = getattr(getattr(model, "generation_config", None), "lang_to_id", None)
        for token, number in zip(additions.tokens, additions.ids, strict=True):
            if languages is not None and _LANGUAGE.fullmatch(str(token)):
                languages[str(token)] = number


def move_ids(holders: Iterable[object], moved: range, by: int) -> None:
    """Add `by` to each setting that names a row in `moved`, as those rows move past new tokens."""
    for holder in {id(holder): holder for holder in holders}.values():
        for name, value in list(vars(holder).items()):
            names_a_row = name.endswith(NAMES_AN_ID) or name == "padding_idx"
            if names_a_row and type(value) is int and value in moved:
                setattr(holder, name, value + by)


def _pools_at_largest(model: PreTrainedModel) -> bool:
    return model.config.model_type in _POOL_BY_CONFIG and model.config.eos_token_id == _LARGEST


def _end_token_id(tokenizer: Tokenizer) -> int | None:
    end = None if tokenizer.eos_token is None else tokenizer.eos_token_id
    return None if end == _LARGEST else end
