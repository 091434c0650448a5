"""slicenn for mlx-lm: new tokens whose rows train, in models of floats or quantized ones.

```py
model, tokenizer = mlx_lm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
lm.add_tokens(model, tokenizer, ["<plural>"])
slicenn.mlx.train_only(model, "new")
...  # train
lm.save(model, tokenizer, "plural")
```
"""

from slicenn.mlx.lm._folders import load, save
from slicenn.mlx.lm._tokens import (
    add_tokens,
    extend_vocabulary,
    load_tokens,
    save_tokens,
    split_tokens,
)

__all__ = [
    "add_tokens",
    "extend_vocabulary",
    "load",
    "load_tokens",
    "save",
    "save_tokens",
    "split_tokens",
]
