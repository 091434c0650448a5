"""Keeping the token ids in a model's configs and modules true when its vocabulary changes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from slicenn._core import architectures
from slicenn._core.architectures import is_token_id_field
from slicenn._core.tokenizer.additions import Additions
from slicenn._core.tokenizer.aliases import Tokenizer

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel


def misreading_warnings(
    models: Sequence[PreTrainedModel], tokenizer: Tokenizer, additions: Additions
) -> list[str]:
    """A warning for each way in which the model, or a part of it, would misread the new ids."""
    if not additions.ids:
        return []
    tokens, new_end_id = list(map(str, additions.tokens)), _end_token_id(tokenizer)
    model_types = {}
    for config in (model.config for model in models):
        end_id = vars(config).get("eos_token_id") if new_end_id is None else new_end_id
        for problem in architectures.misreadings(config.model_type, end_id, tokens):
            model_types[problem] = config.model_type
    return [f"a {model_type} model {problem}." for problem, model_type in model_types.items()]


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
            if is_token_id_field(name)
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
    if not additions.ids:
        return
    end_id = _end_token_id(tokenizer)
    # One text model may lie within another and share its config, so find them all first.
    pooling = [
        model
        for model in models
        if architectures.has_legacy_pooling(
            model.config.model_type, vars(model.config).get("eos_token_id")
        )
    ]
    for holder in (part for model in pooling for part in [model.config, *model.modules()]):
        if end_id is not None and vars(holder).get("eos_token_id") == architectures.LEGACY_END_ID:
            holder.eos_token_id = end_id
    for model in models:
        if (size := getattr(model.config, architectures.UNPADDED_SIZE, None)) is not None:
            setattr(model.config, architectures.UNPADDED_SIZE, max(size, max(additions.ids) + 1))
        languages = getattr(getattr(model, "generation_config", None), "lang_to_id", None)
        for token, token_id in zip(additions.tokens, additions.ids, strict=True):
            if languages is not None and architectures.LANGUAGE_TOKEN.fullmatch(str(token)):
                languages[str(token)] = token_id


def move_ids(holders: Iterable[object], moved: range, by: int) -> None:
    """Add `by` to each setting that names a row in `moved`, as those rows move past new tokens."""
    for holder, name, value in id_settings({id(holder): holder for holder in holders}.values()):
        if type(value) is int and value in moved:
            setattr(holder, name, value + by)


def _end_token_id(tokenizer: Tokenizer) -> int | None:
    end = None if tokenizer.eos_token is None else tokenizer.eos_token_id
    return None if end == architectures.LEGACY_END_ID else end


class IdSetting(NamedTuple):
    """One attribute whose value is a token id, or holds some."""

    holder: object
    name: str
    value: object

    def needed_ids(self) -> set[int]:
        """The ids that it cannot do without. A token that is gone needs no suppressing."""
        ids = set[int]()
        if not self.name.endswith("suppress_tokens"):
            self._mapped(ids.add)
        return ids

    def renumbered(self, new_ids: Mapping[int, int]) -> object:
        """Its value with the new ids. What is no token's id, such as -1, stays."""
        if self.name.endswith("suppress_tokens") and isinstance(self.value, list | tuple):
            return [new_ids[old] for old in self.value if old in new_ids]
        return self._mapped(lambda old: new_ids.get(old, old))

    def _mapped(self, new_id: Callable[[int], object]) -> object:
        name, value = self.name, self.value
        if name == "forced_decoder_ids" and isinstance(value, list | tuple):
            return [[position, _map_ids(old, new_id)] for position, old in value]
        if name == "sequence_bias" and isinstance(value, dict):
            return {_map_ids(old, new_id): bias for old, bias in value.items()}
        return _map_ids(value, new_id)


def id_settings(holders: Iterable[object]) -> list[IdSetting]:
    """Each setting of these objects that names token ids."""
    return [
        IdSetting(holder, name, value)
        for holder in holders
        for name, value in vars(holder).items()
        if value is not None and is_token_id_field(name)
    ]


def _map_ids(value: object, new_id: Callable[[int], object]) -> object:
    if type(value) is int:
        return new_id(value)
    if isinstance(value, list | tuple):
        return type(value)(_map_ids(inner, new_id) for inner in value)
    if isinstance(value, dict):
        return {key: _map_ids(inner, new_id) for key, inner in value.items()}
    return value
