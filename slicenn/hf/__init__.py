"""slicenn for transformers: tokens, trainers, and their place beside PEFT's adapters.

```py
hf.add_tokens(model, tokenizer, ["<plural>"])
slicenn.train_only(model, "new")
...  # train
hf.save(model, tokenizer, "plural")
model, tokenizer = hf.load("plural")
```
"""

from slicenn._core.errors import needs_extra as _needs_extra
from slicenn._migrations.paths import keep_old_paths as _keep_old_paths

with _needs_extra("hf"):
    from slicenn.hf._export.inversion import export_textual_inversion
    from slicenn.hf._export.merged import export_merged
    from slicenn.hf._export.peft_export import export_peft
    from slicenn.hf._export.peft_import import import_peft
    from slicenn.hf._folders.load_folder import load
    from slicenn.hf._folders.save_folder import save
    from slicenn.hf._teaching.training import train_tokens
    from slicenn.hf._trainer.subclass import with_regions
    from slicenn.hf._vocabulary.tokens import (
        add_tokens,
        extend_vocabulary,
        load_tokens,
        save_tokens,
        split_tokens,
        untrained_tokens,
    )
    from slicenn.hf._vocabulary.trim import trim_vocabulary
    from slicenn.hf.callback import RegionsCallback

__all__ = [
    "RegionsCallback",
    "add_tokens",
    "export_merged",
    "export_peft",
    "export_textual_inversion",
    "extend_vocabulary",
    "import_peft",
    "load",
    "load_tokens",
    "save",
    "save_tokens",
    "split_tokens",
    "train_tokens",
    "trim_vocabulary",
    "untrained_tokens",
    "with_regions",
]

_keep_old_paths(__name__)
