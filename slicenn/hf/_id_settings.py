"""The settings that name token ids, in a model's configs, generation configs and modules."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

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
