"""Keeping the sizes and token ids in a model's configs true when its vocabulary changes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from slicenn._core.elements import Shape
from slicenn._core.errors import listing
from slicenn._core.tokenizer.additions import Additions
from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn.torch._compat.configs import NAMES_AN_ID, config_of, counts_tokens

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


def sizes(holders: Iterable[object]) -> list[tuple[object, str, int]]:
    """Each attribute of these configs or modules that is the size of some vocabulary."""
    return [
        (holder, name, value)
        for holder in holders
        for name, value in vars(holder).items()
        if type(value) is int and counts_tokens(name)
    ]


def set_sizes(holders: Iterable[object], changes: Mapping[int, int]) -> None:
    """Replace each vocabulary size that is a key of `changes` by its value."""
    for holder, name, value in sizes(holders):
        if value in changes:
            setattr(holder, name, changes[value])


def shapes_with(model: nn.Module, changes: Mapping[int, int]) -> dict[str, Shape]:
    """The tensors' shapes in an empty model of that class with other vocabulary sizes.

    There are none if a config alone does not build the class.
    """
    config = config_of(model)
    assert config is not None
    fields = config.sizes().items()
    empty = config.empty_model(
        {f: changes[size] for f, size in fields if size in changes and counts_tokens(f[-1])}
    )
    if empty is None:
        return {}
    tensors = [
        *empty.named_parameters(remove_duplicate=False),
        *empty.named_buffers(remove_duplicate=False),
    ]
    return {path: tuple(tensor.shape) for path, tensor in tensors}


_NAMES_IDS = re.compile(
    r"""
      \w*token_(ids?|index|idx)
    | (bos|eos|pad|unk|mask)_index | padding_idx
    | (\w+_)?(start|end|newline|patch|subpatch|loc|low_res)_id
    | (bad|force)_words_ids | forced_decoder_ids | sequence_bias | (begin_)?suppress_tokens
    | (lang|task)_to_id
    """,
    re.VERBOSE,
)


class IdSetting(NamedTuple):
    """One attribute whose value is a token id, or holds some."""

    holder: object
    name: str
    value: object

    def needed_ids(self) -> set[int]:
        """The ids that it cannot do without. A token that is gone needs no suppressing."""
        found = set[int]()

        def note(number: int) -> int:
            found.add(number)
            return number

        if not self.name.endswith("suppress_tokens"):
            self._mapped(note)
        return found

    def renumbered(self, new_ids: Mapping[int, int]) -> object:
        """Its value with the new ids. What is no token's id, such as -1, stays."""
        if self.name.endswith("suppress_tokens") and isinstance(self.value, list | tuple):
            return [new_ids[old] for old in self.value if old in new_ids]
        return self._mapped(lambda old: new_ids.get(old, old))

    def _mapped(self, new_id: Callable[[int], int]) -> object:
        name, value = self.name, self.value
        if name == "forced_decoder_ids" and isinstance(value, list | tuple):
            return [[position, _each_id(old, new_id)] for position, old in value]
        if name == "sequence_bias" and isinstance(value, dict):
            return {_each_id(old, new_id): bias for old, bias in value.items()}
        return _each_id(value, new_id)


def id_settings(holders: Iterable[object]) -> list[IdSetting]:
    """Each setting of these objects that names token ids."""
    return [
        IdSetting(holder, name, value)
        for holder in holders
        for name, value in vars(holder).items()
        if value is not None and _NAMES_IDS.fullmatch(name)
    ]


def _each_id(value: object, new_id: Callable[[int], int]) -> object:
    if type(value) is int:
        return new_id(value)
    if isinstance(value, list | tuple):
        return type(value)(_each_id(inner, new_id) for inner in value)
    if isinstance(value, dict):
        return {key: _each_id(inner, new_id) for key, inner in value.items()}
    return value
