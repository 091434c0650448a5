"""Loading, for any back end. A load checks everything, and only then changes the model."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from slicenn._core.files import encoding, fingerprint
from slicenn._core.files.encoding import File
from slicenn._core.files.load_plan import Paths, paired_buffers, plan_load
from slicenn._core.files.manifest import Manifest
from slicenn._core.files.store import Store
from slicenn._core.model.edits import (
    WeightEdit,
    apply_edits,
    check_edits,
    describe,
)
from slicenn._core.model.weights import W, leaf_of


def load_regions(store: Store[W], file: File, paths: Paths, check_base: bool) -> None:
    found = encoding.read(file)
    edits = plan_load(found, list(map(describe, store.index.weights)), paths)
    load(store, file, found, edits, paths, check_base=check_base)
    tables = {path for entry in found.weights if entry.roles for path in entry.paths}
    if found.tokens and any(each.steps and each.info.weight.path in tables for each in edits):
        warnings.warn(
            f"{file}: its tokens' rows are loaded, but load_regions() adds no token to a "
            "tokenizer. Use load_tokens().",
            stacklevel=4,
        )
    store.follow_sizes({each.info.weight: each.info.shape for each in edits})


def load(
    store: Store[W],
    file: File,
    found: Manifest,
    edits: Sequence[WeightEdit],
    paths: Paths = None,
    *,
    check_base: bool = True,
    undoable: bool = True,
) -> None:
    """Make the last checks, read the file's tensors, and carry out the edits planned from it.

    If `undoable`, the whole tensors that it overwrites are first copied to the host for `unload`.
    """
    buffers = paired_buffers(found, store.index.buffers, paths)
    check_edits(store, edits)
    if check_base:
        pairs = [(edit.entry, edit.info) for edit in edits if edit.entry is not None]
        fingerprint.check_base(store, found, pairs, paths)
    tensors = store.read(file, found)
    apply_edits(store, edits, tensors, buffers, undoable)
    store.note_in_file(leaf_of(edit.info.weight, w.name) for edit in edits for w in edit.writes)
