"""Finding a saved folder and its base, on disk or on the Hugging Face Hub."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from slicenn._core.errors import SliceError, about, listing, needs_extra
from slicenn._core.files import scratch
from slicenn._core.files.encoding import IN_FOLDER, File, as_path
from slicenn._core.folders import description
from slicenn._core.folders.description import Adapter, Description

PEFT_CONFIG, PEFT_TENSORS = "adapter_config.json", "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."  # before each key in PEFT_TENSORS
MLX_TENSORS = "adapters.safetensors"  # mlx-lm's own adapter, whose config has PEFT's file name
# The options of `from_pretrained` that say how to reach the Hub, and not what to fetch.
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token")
NAME_THE_BASE = "Pass base= (or --base), with the name or path of the model that was trained."
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Saved(NamedTuple):
    """A saved folder on this disk, all of whose files are present."""

    path: Path
    description: Description

    @property
    def regions(self) -> Path:
        return self.path / IN_FOLDER


def open_saved(source: File, options: Mapping[str, object]) -> Saved:
    """Open a folder, or download the one with that Hub id. `options` are `from_pretrained`'s."""
    path = as_path(source)
    with about(str(source)):
        if path.is_file():
            raise SliceError(
                "it is a file, and not a folder that save() wrote. Load a file of regions into "
                "its base with load_tokens() or load_regions()."
            )
        if not path.is_dir():
            path = _download(source, hub_options(options))
        scratch.clear_abandoned(path)
        if not (path / description.FILE).is_file():
            return Saved(path, _described_by_its_files(path))
        described = description.read(path / description.FILE)
        names = dict.fromkeys([IN_FOLDER, *described.files])
        if missing := listing(name for name in names if not (path / name).is_file()):
            raise SliceError(f"the folder is damaged: it lacks {missing}. Copy or save it again.")
        return Saved(path, described)


def hub_options(options: Mapping[str, object]) -> dict[str, Any]:
    """Those of `from_pretrained`'s options that hold for every download."""
    return {name: options[name] for name in _HUB_OPTIONS if name in options}


def is_hub_id(name: object) -> bool:
    return isinstance(name, str) and _HUB_ID.fullmatch(name) is not None


def base_to_load(saved: Saved, given: File | None) -> tuple[str, dict[str, str]]:
    """The user's `base=` or else the folder's, and the options that say where in it to look."""
    base = saved.description.base
    if given is not None:
        name = given if isinstance(given, str) else os.fspath(as_path(given))
    elif base.name is not None:
        name = base.name
    else:
        raise SliceError(
            "the folder does not name its base, as slicenn 0.2 saved it or the model was not "
            f"loaded by name. {NAME_THE_BASE}"
        )
    if not (Path(name).is_dir() or is_hub_id(name)):
        raise SliceError(f"the base {name!r} is no folder on this machine. {NAME_THE_BASE}")
    if Path(name, PEFT_CONFIG).is_file() and not Path(name, "config.json").is_file():
        raise SliceError(f"the base {name!r} is an adapter, and no whole model. {NAME_THE_BASE}")
    # A copy of the base may have the same layout, or hold only the part that is needed.
    is_same = name == base.name
    inside = Path(name, base.subfolder or "")
    where = {
        "revision": is_same and base.revision,
        "subfolder": (is_same or inside.is_dir()) and base.subfolder,
        "variant": (is_same or any(f".{base.variant}" in f.name for f in inside.glob("*")))
        and base.variant,
    }
    return name, {option: value for option, value in where.items() if value}


@contextlib.contextmanager
def loading_base(name: str) -> Iterator[None]:
    """Turn a library's failure to find or read the base into an error that says what to do."""
    try:
        yield
    except (SliceError, TypeError):
        raise
    except Exception as error:  # the Hub's errors, safetensors' and json's share no other class
        if "trust_remote_code" in str(error):
            raise SliceError(
                f"the base {name!r} runs code of its own. If you trust it, pass "
                "trust_remote_code=True (or --trust-remote-code)."
            ) from error
        cause = f"cannot load the base {name!r} ({first_line(error)})"
        raise SliceError(f"{cause}. {NAME_THE_BASE}") from error


@contextlib.contextmanager
def failing_as(cause: str, remedy: str = "") -> Iterator[None]:
    """Turn another library's failure in this block into a `SliceError` that quotes it."""
    try:
        yield
    except SliceError:
        raise
    except Exception as error:  # the Hub's errors, tokenizers' and json's share no other class
        raise SliceError(f"{cause} ({first_line(error)}). {remedy}".rstrip()) from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _download(source: File, options: Mapping[str, Any]) -> Path:
    """Fetch what loading needs, and not the checkpoints that a trainer may have pushed."""
    if not isinstance(source, str) or not is_hub_id(source):
        raise SliceError("there is no such folder. Name one that save() wrote, or its Hub id.")
    with needs_extra("hf"):
        from huggingface_hub import snapshot_download

    remedy = "Check the spelling and the connection; for a private model, log in."
    with failing_as("there is no such folder, and the Hub gave no such model", remedy):
        # The two configs tell a whole model or an adapter from a folder of slicenn's.
        known = [description.FILE, "config.json", PEFT_CONFIG]
        first = Path(snapshot_download(source, allow_patterns=known, **options))
        if (first / description.FILE).is_file():
            wanted = [IN_FOLDER, *description.read(first / description.FILE).files]
        else:
            wanted = [IN_FOLDER, PEFT_TENSORS, "*.json", "*.jinja", "*.model", "*.txt"]
        # It is the same commit, whatever is pushed in between.
        where = {"revision": first.name, "ignore_patterns": ["*checkpoint*/*"], **options}
        return Path(snapshot_download(source, allow_patterns=wanted, **where))


def _described_by_its_files(folder: Path) -> Description:
    """A trainer's folder from slicenn 0.2, or from `RegionsCallback`, has no description."""
    if not (folder / IN_FOLDER).is_file():
        if (folder / PEFT_CONFIG).is_file():
            remedy = "It holds an adapter: open it with the library that wrote it."
        elif (folder / "config.json").is_file():
            remedy = "It holds a whole model: open it with from_pretrained() or mlx_lm.load()."
        else:
            remedy = "Name a folder that save() or with_regions() wrote."
        raise SliceError(f"it is a folder with no {IN_FOLDER}. {remedy}")
    has_tokenizer = (folder / "tokenizer_config.json").is_file()
    processor: description.ProcessorKind | None = "tokenizer" if has_tokenizer else None
    if any(folder.glob("*processor_config.json")):
        processor = "processor"  # `AutoProcessor` also opens an image processor alone
    adapters = {"default": Adapter(trainable=True)} if (folder / PEFT_CONFIG).is_file() else {}
    for config in sorted(folder.glob(f"*/{PEFT_CONFIG}")):
        if not (config.parent / IN_FOLDER).is_file():  # else it is a checkpoint
            adapters[config.parent.name] = Adapter(config.parent.name, active=not adapters)
    return Description(processor=processor, adapters=adapters)
