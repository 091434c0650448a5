"""What a back end supplies for saving and loading."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Protocol

from slicenn._core.files.encoding import File, FileOrStream
from slicenn._core.files.manifest import Manifest
from slicenn._core.model.editor import Editor, LeafWrite
from slicenn._core.model.weights import Leaf, Values, W


class Store(Editor[W], Protocol[W]):
    """An editor that can also move values between a model and a file."""

    def exported(self, leaf: Leaf[W]) -> Values:
        """A leaf's values for a file. It raises if a file cannot hold them."""

    def write(self, file: FileOrStream, contents: Manifest, tensors: Mapping[str, Values]) -> None:
        """Write the file through `manifest.write`."""

    def read(self, file: File, contents: Manifest) -> Mapping[str, Values]:
        """The file's tensors, by key."""

    def check_writable(self, weight: W) -> None:
        """Raise unless the weight's leaves can take values."""

    def write_leaf(self, leaf: Leaf[W], write: LeafWrite, values: Values) -> None:
        """Do what `write` says, with `values` as its tensor or its mean."""

    def note_in_file(self, leaves: Iterable[Leaf[W]]) -> None:
        """Note that a file holds these leaves as they are now."""
