"""A model's checkpoint: the folder or Hub repository that it was loaded from, and its files."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from slicenn._core.errors import SliceError
from slicenn._core.folders.hub import is_hub_id
from slicenn._core.model import base

CONFIG = "config.json"
OPTIONS = ("revision", "subfolder", "variant", "cache_dir")  # of `from_pretrained`, that say where
_SNAPSHOT = re.compile(r"models--(?P<name>[^/]+)/snapshots/(?P<revision>[0-9a-f]{40})$")
# A file of weights or an index of shards. Either group is the variant, such as "fp16".
_WEIGHTS = re.compile(
    r"(?:pytorch_)?model(?:\.([\w-]+))?\.(?:safetensors|bin)(?:\.index(?:\.([\w-]+))?\.json)?"
)
_LOST = "./"  # before a relative path that leads nowhere now, so that it passes for no Hub id
_ATTRIBUTE, _TRIMMED_FROM = "_slicenn_base", "_slicenn_trimmed_from"
_DIRECTORY_AT_IMPORT = base.working_directory()


class Checkpoint(NamedTuple):
    """Where a model's weights came from. All is None for a model that was built in memory."""

    name: str | None = None  # a Hub id or an absolute path
    revision: str | None = None  # a commit on the Hub
    subfolder: str | None = None
    variant: str | None = None
    root: str | None = None  # the repository on this disk: its folder, or a snapshot in the cache

    @property
    def folder(self) -> Path | None:
        """The folder on this disk that has its `config.json`, if there is one."""
        folder = None if self.root is None else Path(self.root, self.subfolder or "")
        return folder if folder is not None and (folder / CONFIG).is_file() else None

    def check_not_overwritten(self, target: Path) -> None:
        target = target.resolve()
        is_own = any(target == Path(folder) for folder in (self.root, self.folder) if folder)
        if self.name is not None and self.name.startswith(_LOST) and (target / CONFIG).is_file():
            is_own = target.name == Path(self.name).name
        if is_own:
            raise SliceError(
                f"{target}: it is the model's base, whose files would be overwritten. Name another "
                "folder."
            )


def identify(
    model: object,
    name_or_path: str | None,
    model_type: str = "",
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    cache_dir: str | Path | None = None,
) -> Checkpoint:
    """The checkpoint of a model that was loaded by that name. It downloads nothing.

    A model does not know the options that it was loaded with. Those that are left out are the
    ones that `remember` kept, or else the likeliest that the files on this disk allow. A wrong
    guess makes a save larger and no less right, since the model is compared with what is named.
    """
    known = Checkpoint(*vars(model).get(_ATTRIBUTE, ()))
    if known.root and not any((revision, subfolder, variant, cache_dir)):
        return known
    name = known.name or name_or_path
    if not name:
        return Checkpoint()
    revision = revision or known.revision
    subfolder, variant = subfolder or known.subfolder, variant or known.variant
    if (local := _local_folder(name, base.directory_at_record(model))) is not None:
        root = next((p for p in (local, *local.parents) if _SNAPSHOT.search(p.as_posix())), local)
        snapshot = _SNAPSHOT.search(root.as_posix())
        name = snapshot["name"].replace("--", "/") if snapshot else str(local)
        roots = [root]
        if local != root:
            subfolder = (local / (subfolder or "")).relative_to(root).as_posix()
    else:
        known_cache = known.root and known.revision and Path(known.root).parents[2]
        roots = _cached_snapshots(name, revision, cache_dir or known_cache)
    if not roots:
        is_lost = is_hub_id(name) and revision is None and not _is_on_hub(name)
        return Checkpoint(_LOST + name if is_lost else name, revision, subfolder, variant)
    with_weights = _weight_files(roots, subfolder, variant, model_type)
    root, subfolder, variant = next(with_weights, (roots[0], subfolder, variant))
    commit = root.name if _SNAPSHOT.search(root.as_posix()) else None
    return Checkpoint(name, commit, subfolder, variant, str(root))


def remember(model: object, checkpoint: Checkpoint) -> None:
    """Have `identify` give this checkpoint from now on. It is kept as plain data, for pickles."""
    vars(model)[_ATTRIBUTE] = tuple(checkpoint)


def is_remembered(model: object) -> bool:
    return _ATTRIBUTE in vars(model)


def mark_trimmed(model: object, checkpoint: Checkpoint) -> None:
    """Note that the model has no checkpoint any more, and which one it was first cut from."""
    vars(model).pop(_ATTRIBUTE, None)
    vars(model).setdefault(_TRIMMED_FROM, tuple(checkpoint))


def trimmed_from(model: object) -> Checkpoint | None:
    fields = vars(model).get(_TRIMMED_FROM)
    return None if fields is None else Checkpoint(*fields)


def _local_folder(name: str, directory_at_record: str) -> Path | None:
    """A relative path starts where the model was loaded, and the program may have moved since."""
    starts = (directory_at_record, base.working_directory(), _DIRECTORY_AT_IMPORT)
    folders = (Path(start, name) for start in starts)
    return next((f.resolve() for f in folders if _model_folders(f, None, "")), None)


def _cached_snapshots(name: str, revision: str | None, cache_dir: str | Path | None) -> list[Path]:
    """The revision's snapshot in the Hub's cache. With none named: main's, then all the others."""
    from huggingface_hub import constants

    if not is_hub_id(name):
        return []
    cache = Path(cache_dir or constants.HF_HUB_CACHE).expanduser().resolve()
    repository = cache / f"models--{name.replace('/', '--')}"
    reference = repository / "refs" / (revision or "main")
    commit = reference.read_text(encoding="utf-8").strip() if reference.is_file() else revision
    snapshots = sorted(repository.glob("snapshots/*"), key=lambda path: (path.name != commit, path))
    return [path for path in snapshots if revision is None or path.name == commit]


@functools.cache
def _is_on_hub(name: str) -> bool:
    """Tells a model from another cache folder from a relative path that no longer leads to one."""
    from huggingface_hub import repo_exists

    try:
        return repo_exists(name)
    except Exception:  # the Hub's errors and its client's share no class
        return "/" in name


def _weight_files(
    roots: Sequence[Path], subfolder: str | None, variant: str | None, model_type: str
) -> Iterator[tuple[Path, str | None, str | None]]:
    """Each root, subfolder and variant that has weights and fits the options, likeliest first."""
    for root in roots:
        for folder in _model_folders(root, subfolder, model_type)[:1]:
            matches = filter(None, (_WEIGHTS.fullmatch(file.name) for file in folder.iterdir()))
            inner = None if folder == root else folder.relative_to(root).as_posix()
            for name in sorted({match[1] or match[2] or "" for match in matches}):
                if variant in (None, name):
                    yield root, inner, name or None


def _model_folders(root: Path, subfolder: str | None, model_type: str) -> list[Path]:
    """The root and its subfolders, if they have a config. Those of that type come first."""
    configs = [root / subfolder / CONFIG] if subfolder else [root / CONFIG]
    configs += [] if subfolder else sorted(root.glob(f"*/{CONFIG}"))
    quoted, present = f'"{model_type}"'.encode(), filter(Path.is_file, configs)
    return [file.parent for file in sorted(present, key=lambda f: quoted not in f.read_bytes())]
