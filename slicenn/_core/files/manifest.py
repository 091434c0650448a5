"""What a file says, apart from its tensors' values. `docs/files.md` specifies the format."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from slicenn._core.elements import Elements, Shape
from slicenn._core.errors import SliceError
from slicenn._core.partition import Growth
from slicenn._core.selector import address

VERSION = 3  # the one that is written. Every earlier one is read too
ROLES = ("embedding", "head", "bias")
TOKEN_OPTIONS = ("special", "normalized", "lstrip", "rstrip", "single_word")
# diffusers takes any file of one tensor for a textual inversion, with the key as its token. Given
# two, it refuses, and prints the keys. So such a file gets a second tensor, with this key.
NOTICE = "for load_tokens() of slicenn; export_textual_inversion() writes a file for diffusers"
SUMS = 12  # in a fingerprint
BANDS = 64  # at most, in a fingerprint of formats 1 and 2

BandFingerprint = list[list[float]]  # for each band of rows: a signed sum, a norm and one element


class Fingerprint(NamedTuple):
    """A few numbers that identify some values, up to rounding. See `fingerprint.py`."""

    bits: int  # the precision of those values: 16 for half precision or better
    norm: float
    sums: tuple[float, ...]  # rounded, and in thousandths of the norm


class TensorGroup(NamedTuple):
    """Tensors of the base whose paths differ only in numbers, such as each layer's `q_proj`."""

    members: int
    elements: int
    fingerprint: Fingerprint


@dataclass(frozen=True, eq=False)
class FileEntry:
    """What a file says of one weight. An unsplit weight has no regions: all of it is `rest`."""

    paths: tuple[str, ...]  # one for each owner
    base: Shape  # before the growth in `growth`
    dtype: str  # the weight's, as safetensors spells it
    axis_order: str | None  # a letter for each axis, such as "OIHW"
    regions: Mapping[str, Elements]  # cut and grown, as they were made; `rest` is not among them
    growth: tuple[Growth, ...]
    saved: Mapping[str, bool]  # the leaves that have a tensor, and whether each is trainable
    fingerprint: Fingerprint | None = None  # of a `rest` that is left out
    roles: tuple[str, ...] = ()  # of ROLES; a tied table has two
    token_axis: int | None = None  # the axis that token ids index
    overlay: bool = False
    own_dtype: tuple[str, ...] = ()  # the regions that keep their dtype when the model is cast
    resized_from: Shape | None = None  # its shape in the base model, if that is not `base`
    optional: bool = False  # it is only a random initialization, so a model may lack it
    band_fingerprint: BandFingerprint | None = None  # formats 1 and 2 have it for `fingerprint`

    def key(self, name: str) -> str:
        """The key of a leaf's tensor."""
        return address(self.paths[0], name if self.regions else None)


class Token(NamedTuple):
    """A token that was added to a tokenizer, and its id when the file was written."""

    id: int
    content: str
    options: Mapping[str, bool]  # of TOKEN_OPTIONS
    # Only of a token that was learned: the two that its BPE merge joins, or else none.
    parts: tuple[str, ...] | None = None
    score: float | None = None  # only of a token that a Unigram tokenizer learned


class TensorHeader(NamedTuple):
    """A tensor, as the safetensors header describes it."""

    dtype: str
    shape: Shape


@dataclass(frozen=True, eq=False)
class Manifest:
    """A file's metadata."""

    weights: tuple[FileEntry, ...]
    buffers: tuple[str, ...] = ()  # their paths, which are also their tensors' keys
    tokens: tuple[Token, ...] | None = None  # None unless `save_tokens` wrote the file
    # The base model's other tensors, by their path with `*` for each number.
    base: Mapping[str, TensorGroup] = field(default_factory=dict)
    base_tokens: int | None = None  # with `tokens`: how many ids the base's own tokens take up
    resized_buffers: tuple[str, ...] = ()  # those of `buffers` that the base has another shape for
    version: int = VERSION
    tensors: Mapping[str, TensorHeader] = field(default_factory=dict)  # filled in by `read`


def damaged(cause: str) -> SliceError:
    return SliceError(f"the file is damaged: {cause}. Copy or save it again.")
