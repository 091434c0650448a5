"""Undoing the renaming and fusing that `from_pretrained` does to a checkpoint's tensors.

`save_pretrained` does this too, but only to a whole state dict, which it then writes.
"""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor

_CONVERSIONS = "_weight_conversions"  # those that transformers 5 applied as it loaded the model


def copy_conversions(loaded: Any, built: Any) -> None:
    """Have a model that was built from a config save its tensors as a loaded one does."""
    setattr(built, _CONVERSIONS, getattr(loaded, _CONVERSIONS, None))


def to_checkpoint_names(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of a model's tensors, under the names and in the pieces that its checkpoint has."""
    from transformers import modeling_utils

    if hasattr(modeling_utils, "revert_weight_conversion"):
        return modeling_utils.revert_weight_conversion(model, tensors)
    # transformers 4 only renames, by patterns that start with a literal prefix.
    renamings = {
        new: re.sub(r"^\^|\(.*\)", "", old)
        for old, new in model._checkpoint_conversion_mapping.items()
    }

    def old_name(key: str) -> str:
        new = next((new for new in renamings if re.search(new, key)), None)
        return key if new is None else re.sub(new, renamings[new], key)

    return {old_name(key): tensor for key, tensor in tensors.items()}
