"""Loading, for any back end. A load checks everything, and only then changes the model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path

from slicenn._core.errors import warn
from slicenn._core.files import encoding, fingerprint, mix
from slicenn._core.files.encoding import File, FileOrStream, on_disk
from slicenn._core.files.load_plan import LoadPlan, Paths, pair_buffers, plan_load
from slicenn._core.files.manifest import Manifest
from slicenn._core.model.editor import Editor
from slicenn._core.model.edits import apply_edits, check_edits, describe
from slicenn._core.model.weight import W, leaf_of

# One file, or several with their strengths. A mapping's key type is invariant.
Files = FileOrStream | Mapping[str, float] | Mapping[Path, float] | Mapping[FileOrStream, float]


def load_regions(editor: Editor[W], files: Files, paths: Paths, check_base: bool) -> None:
    """The public `load_regions`, which also takes file objects, folders and several files."""
    with ExitStack() as stack:
        if isinstance(files, Mapping):
            weighted = [(stack.enter_context(on_disk(file)), s) for file, s in files.items()]
            mix.load_mixture(editor, weighted, paths, check_base)
            return
        manifest = encoding.read(file := stack.enter_context(on_disk(files)))
        plan = load(editor, file, manifest, paths=paths, check_base=check_base)
    if manifest.tokens and plan.adds_token_rows:
        warn(
            f"{file}: its tokens' rows are loaded, but load_regions() adds no token to a "
            "tokenizer. Use load_tokens()."
        )


def load(
    editor: Editor[W],
    file: File,
    manifest: Manifest,
    plan: LoadPlan | None = None,
    *,
    paths: Paths = None,
    check_base: bool = True,
    undoable: bool = True,
    while_editing: AbstractContextManager[object] | None = None,
) -> LoadPlan:
    """Load one file into a model. Files, token files, folders and checkpoints all come here.

    Args:
        editor: The model's.
        file: Its path.
        manifest: The file's, or the part of it to load.
        plan: Where the entries go. By default each goes to the weight at its path.
        paths: Saved paths to the model's.
        check_base: Whether to refuse a model that is not the file's base.
        undoable: Whether to first copy the whole tensors that it overwrites, for `unload`.
        while_editing: Entered once all checks have passed, and left when the weights are set.

    Returns:
        The plan that it carried out.
    """
    if plan is None:
        plan = plan_load(manifest, list(map(describe, editor.index.weights)), paths)
    buffers = pair_buffers(manifest, editor.index.buffers, paths)
    check_edits(editor, plan.edits)
    if check_base:
        fingerprint.check_base(editor.index, manifest, plan.pairs, paths)
    tensors = editor.read_tensors(os.fspath(file))
    with while_editing or nullcontext():
        apply_edits(editor, plan.edits, tensors, buffers, undoable)
    editor.note_in_file(
        leaf_of(edit.info.weight, write.name) for edit in plan.edits for write in edit.writes
    )
    # The sizes of tables that are planned as such are the `Vocabulary`'s to update.
    others = (edit.info for edit in plan.edits if edit.info.token_axis is None)
    editor.follow_sizes({info.weight: info.shape for info in others})
    return plan
