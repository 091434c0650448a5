"""Opening a command's MODEL: a stock checkpoint, a sentence encoder or a saved folder."""

from __future__ import annotations

import contextlib
import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slicenn._core.errors import SliceError, needs_extra, warn
from slicenn._core.files.encoding import IN_FOLDER
from slicenn._core.folders import hub
from slicenn._core.tokenizer.subwords import is_mistral_common

if TYPE_CHECKING:
    import torch
    from torch import nn
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

# `device_map` puts weights straight on these kinds of device, and refuses those it does not know.
_LOADED_DIRECTLY = ("cuda", "mps", "xpu")


def open_model(
    name: str,
    dtype: str = "auto",
    *,
    device: str | None = "cpu",
    load_in_4bit: bool = False,
    trust_remote_code: bool = False,
) -> tuple[nn.Module, PreTrainedTokenizerBase]:
    """Load a model and its tokenizer from a folder or a Hub id. The arguments are the options'."""
    options: dict[str, Any] = {"quantization_config": _four_bits()} if load_in_4bit else {}
    target = None if device == "auto" else _usable_device(device)
    if target is None or load_in_4bit or target.type in _LOADED_DIRECTLY:
        options["device_map"] = "auto" if target is None else {"": target}
    with _loading(name):
        model, tokenizer = _load(name, dtype, trust_remote_code, options)
    if target is not None and target.type != "cpu" and "device_map" not in options:
        _move(model, target)
    return model, tokenizer


def open_tokenizer(name: str, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    """Load only the tokenizer. A saved folder's has its new tokens."""
    with _loading(name):
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
        if is_mistral_common(tokenizer):
            return AutoTokenizer.from_pretrained(name, mistral_format=False)
        return tokenizer


def open_without_weights(
    name: str, trust_remote_code: bool = False
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The transformers model on the meta device, and its tokenizer, for a dry run."""
    import torch

    tokenizer = open_tokenizer(name, trust_remote_code)
    with _loading(name):
        saved = hub.open_saved(name, {}) if is_saved(name) else None
        base, where = (name, {}) if saved is None else hub.base_to_load(saved, None)
        config = _config(base, trust_remote_code, **where)
        text_config = config.get_text_config()
        if saved is not None:
            text_config.vocab_size = max(text_config.vocab_size, len(tokenizer))
        cls = _model_class(config, trust_remote_code)
        with torch.device("meta"):
            if hasattr(cls, "from_config"):
                return cls.from_config(config, trust_remote_code=trust_remote_code), tokenizer
            return cls(config).to(config.dtype or torch.float32), tokenizer


def is_saved(name: str) -> bool:
    """Whether MODEL is a folder from `hf.save`, which holds only what differs from its base."""
    return _file(name, IN_FOLDER) is not None


def _load(
    name: str, dtype: str, trust_remote_code: bool, options: dict[str, Any]
) -> tuple[nn.Module, PreTrainedTokenizerBase]:
    if is_saved(name):
        from slicenn import hf

        options = options if dtype == "auto" else options | {"dtype": dtype}
        model, processor = hf.load(name, trust_remote_code=trust_remote_code, **options)
        return model, getattr(processor, "tokenizer", processor)
    if _is_sentence_encoder(name):
        encoder = _sentence_transformer(name, trust_remote_code, options | {"dtype": dtype})
        return encoder.eval(), encoder.tokenizer
    cls = _model_class(_config(name, trust_remote_code), trust_remote_code)
    tokenizer = open_tokenizer(name, trust_remote_code)
    model = cls.from_pretrained(name, dtype=dtype, trust_remote_code=trust_remote_code, **options)
    return model, tokenizer


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    """Turn a library's failure to find or read MODEL into an error that names it."""
    if not (Path(name).is_dir() or hub.is_hub_id(name)):
        raise SliceError(f"{name}: there is no such folder. Name a model's folder or its Hub id.")
    with needs_extra("hf"):
        import transformers  # noqa: F401
    try:
        yield
    except SliceError:
        raise
    except Exception as error:  # the Hub's errors, safetensors' and json's share no other class
        if "trust_remote_code" in str(error):
            raise SliceError(
                f"{name}: it runs code of its own. If you trust it, pass --trust-remote-code."
            ) from error
        raise SliceError(f"{name}: cannot load it ({hub.first_line(error)}).") from error


def _file(name: str, file: str) -> Path | None:
    """One of a folder's or a Hub repository's files, if it has it."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    with contextlib.suppress(EntryNotFoundError):
        return Path(hf_hub_download(name, file))
    return None


def _config(name: str, trust_remote_code: bool, **where: Any) -> PretrainedConfig:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, **where)


def _model_class(config: PretrainedConfig, trust_remote_code: bool) -> Any:
    """The class that the checkpoint names. Another would drop its head, or draw one at random.

    For a trusted model with code of its own, it is the auto class that leads there.
    """
    import transformers

    from slicenn.hf._model.settings import auto_class_for

    named = (config.architectures or [""])[0]
    cls, auto_class = getattr(transformers, named, None), auto_class_for(named, config)
    if auto_class and trust_remote_code:
        return getattr(transformers, auto_class)
    if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel):
        return cls
    if auto_class:
        raise ValueError("its class needs trust_remote_code")
    raise ValueError('the "architectures" in its config.json name no class of transformers')


def _is_sentence_encoder(name: str) -> bool:
    """The library's rerankers and sparse encoders have a modules.json too, and name their class."""
    if _file(name, "modules.json") is None:
        return False
    file = _file(name, "config_sentence_transformers.json")
    settings = {} if file is None else json.loads(file.read_bytes())
    if settings.get("model_type") not in (None, "SentenceTransformer"):
        return False
    if not (is_installed := importlib.util.find_spec("sentence_transformers") is not None):
        warn(
            f"{name} is a sentence encoder, but sentence-transformers is not installed. So it is "
            "opened as a plain encoder, and measured by its mean state and not its own pooling. "
            "Install that package to mend this, and to use --translations."
        )
    return is_installed


def _sentence_transformer(name: str, trust_remote_code: bool, options: dict[str, Any]) -> Any:
    from sentence_transformers import SentenceTransformer

    device = None if "device_map" in options else "cpu"
    return SentenceTransformer(
        name, device=device, trust_remote_code=trust_remote_code, model_kwargs=options
    )


def _usable_device(device: str | None) -> torch.device:
    """The device that `--device` names, or by default the first accelerator."""
    import torch

    try:
        chosen = torch.device(device or torch.accelerator.current_accelerator(True) or "cpu")
        torch.zeros(1, device=chosen).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # each back end has its own way
        raise SliceError(
            f"--device {device}: PyTorch cannot use it ({hub.first_line(error)[:80]}). Name cpu, "
            "auto, or a device that this machine has."
        ) from error
    return chosen


def _move(model: nn.Module, device: torch.device) -> None:
    """On some kinds of device `to` makes new parameters, which unties them. A swap does not."""
    from torch import __future__ as flags

    earlier = flags.get_swap_module_params_on_conversion()
    flags.set_swap_module_params_on_conversion(True)
    try:
        model.to(device)
    finally:
        flags.set_swap_module_params_on_conversion(earlier)


def _four_bits() -> Any:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise SliceError("--load-in-4bit needs bitsandbytes. Install that package.")
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16"
    )
