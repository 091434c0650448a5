"""Writing and loading a saved folder, for transformers and for mlx-lm."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from slicenn._core.errors import SliceError, about, listing, warn
from slicenn._core.files import encoding, load_file, save_file
from slicenn._core.files.encoding import IN_FOLDER, File
from slicenn._core.files.manifest import Manifest
from slicenn._core.folders import card, checkpoint, description, hub
from slicenn._core.folders.description import Description
from slicenn._core.folders.write_folder import staged
from slicenn._core.model.difference import Difference, never_trained
from slicenn._core.model.editor import Editor
from slicenn._core.model.edits import REGION_BITS, dtype_code
from slicenn._core.model.weight import Module, W, dtype_name
from slicenn._core.partition import REST
from slicenn._core.tables import token_files
from slicenn._core.tables.vocabulary import Vocabulary
from slicenn._core.tokenizer.aliases import Tokenizer

_EXPLAINED = "_slicenn_explained"  # on a model, once a save has said why it is large
_OPTIONS = "revision=, subfolder=, variant= or cache_dir="


class Changes(NamedTuple):
    """All that turns a model's checkpoint into the model."""

    tensors: Difference[Any]
    description: Description  # the base, and the changes to the two configs
    failure: str | None = None  # why the checkpoint could not be opened. Then every tensor differs


def check_options(options: Mapping[str, object]) -> None:
    if unknown := [name for name in options if name not in checkpoint.OPTIONS]:
        raise SliceError(f"save() takes no option {listing(unknown)}. It takes {_OPTIONS}.")


def explain_size(model: Module, changes: Changes) -> None:
    """Say once if the folder holds whole weights that may well be some checkpoint's."""
    name = changes.description.base.name
    if name is None or _EXPLAINED in vars(model):
        return
    if changes.failure is not None:
        cause = f"cannot open the checkpoint {name!r} ({changes.failure}), so every weight is"
    elif paths := listing([weight.path for weight in never_trained(changes.tensors)], 2):
        cause = f"{paths} had other values than in {name!r} before slicenn's first call, and so are"
    else:
        return
    warn(f"{cause} saved whole. If the model was loaded with {_OPTIONS}, give save() the same.")
    model.__dict__[_EXPLAINED] = True


def write(
    folder: Path,
    editor: Editor[W],
    vocabulary: Vocabulary[W] | None,
    tokenizer: Tokenizer | None,
    changes: Changes,
    write_others: Callable[[Path], None],
    *,
    by_trainer: bool = False,
    replace_model: bool = False,
) -> None:
    """Write a folder whole, or not at all. Every rank of a distributed model must call this.

    The first rank calls `write_others`, with a folder for the tokenizer and any adapters. A trainer
    overwrites the files of an older run. `replace_model` is as for `Staging.commit`.
    """

    def finish() -> None:
        write_others(staging.path)
        for file in staging.path.rglob(card.FILE):  # PEFT's, which knows nothing of the regions
            file.unlink()
        complete = dataclasses.replace(changes.description, files=tuple(staging.files()))
        description.write(staging.path, complete)
        if card.is_replaceable(folder / card.FILE):
            text = card.render(card.read_contents(staging.path / IN_FOLDER, complete))
            (staging.path / card.FILE).write_text(text, encoding="utf-8")
        staging.commit(replace_model=replace_model, overwrite=by_trainer)

    with staged(folder) as staging:
        editor.on_first_rank(staging.open)
        file = staging.path / IN_FOLDER
        write_regions(editor, vocabulary, tokenizer, changes.tensors, file, by_trainer)
        editor.on_first_rank(finish)


def write_regions(
    editor: Editor[W],
    vocabulary: Vocabulary[W] | None,
    tokenizer: Tokenizer | None,
    difference: Difference[W],
    file: Path,
    with_trainable: bool,
) -> None:
    """Write all that differs from the base and is in no adapter, with any tokens' strings.

    A trainer's checkpoint also needs what is trainable but has not moved yet: it may have by the
    time that the trainer goes back to its best checkpoint.
    """
    index = editor.index
    trainable = filter(index.trains, index.leaves()) if with_trainable else ()
    candidates = dict.fromkeys([*difference.leaves, *trainable])
    leaves = [x for x in candidates if x.region is not None or not index.is_adapter(x.weight)]
    tokens = None
    if vocabulary is not None and (known := vocabulary.tokenizer_for_rows(tokenizer)) is not None:
        tokens = token_files.token_metadata(vocabulary, known)
    save_file.write(editor, file, leaves, difference, tokens)


class Opened(NamedTuple):
    """A saved folder that is being loaded."""

    saved: hub.Saved
    manifest: Manifest
    base_name: str
    options: dict[str, Any]  # for loading the base: the user's, over those that were recorded
    check_base: bool

    def load_regions(
        self,
        editor: Editor[W],
        find_tables: Callable[[], Vocabulary[W]],
        tokenizer: Tokenizer | None,
        widen: Callable[[W, Any], None],
    ) -> None:
        """Put the folder's file on the base. `widen` casts one of its tensors to a wider dtype."""
        file, manifest, check_base = self.saved.regions, self.manifest, self.check_base
        whole = {p: e.dtype for e in manifest.weights if REST in e.saved for p in e.paths}
        whole |= {path: manifest.tensors[path][0] for path in manifest.buffers}
        model_bits = _bits(self.saved.description.base.dtype or "")
        for tensor in editor.index.tensors:
            # A tensor that was kept wider than the saved model stays so.
            dtype = next((whole[path] for path in tensor.paths if path in whole), "")
            bits = max(model_bits, _bits(dtype_name(tensor.dtype)))
            if bits < _bits(dtype) < math.inf and not tensor.packed:
                widen(tensor, editor.dtypes[dtype])
        with about(f"on the base {self.base_name!r}"):
            if manifest.tokens is None or tokenizer is None:
                load_file.load(editor, file, manifest, check_base=check_base)
            else:
                token_files.load_tokens(find_tables(), tokenizer, file, None, check_base, manifest)


def _bits(dtype: str) -> float:
    """The width of a float dtype, in either spelling. Any other dtype counts as widest."""
    return REGION_BITS.get(dtype_code(dtype), math.inf)


@contextlib.contextmanager
def opened(source: File, base: File | None, options: Mapping[str, Any]) -> Iterator[Opened]:
    """Open the folder of `load(source, base=base, **options)`. Errors in the block name it."""
    options = dict(options)
    check_base = options.pop("check_base", True)
    saved = hub.open_saved(source, options)
    manifest = encoding.read(saved.regions)
    with about(str(source)):
        name, recorded = hub.base_to_load(saved, base)
        yield Opened(saved, manifest, name, recorded | options, check_base)
