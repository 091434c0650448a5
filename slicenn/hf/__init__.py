"""slicenn for transformers: tokens, and their place beside PEFT's adapters."""

from slicenn._core.errors import needs_extra as _needs_extra

with _needs_extra("hf"):
    from slicenn.hf._tokens import add_tokens, load_tokens, save_tokens, split_tokens

__all__ = ["add_tokens", "load_tokens", "save_tokens", "split_tokens"]
