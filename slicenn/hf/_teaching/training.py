"""`train_tokens`: its checks, its defaults, and the choice of its loss."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Iterable

from torch import nn
from transformers import PreTrainedTokenizerBase

from slicenn._core.errors import SliceError
from slicenn._core.files.encoding import File, as_path
from slicenn._core.tokenizer.subwords import kind_of
from slicenn.hf._evaluation.tasks import transformer_in
from slicenn.hf._teaching import loop
from slicenn.hf._teaching.decoder import DecoderDistillation
from slicenn.hf._teaching.distillation import Distillation
from slicenn.hf._teaching.hidden_states import is_causal
from slicenn.hf._teaching.model_state import training_only
from slicenn.hf._teaching.token_region import TokenRegion
from slicenn.hf._teaching.translation import Translation, sentence_encoder, tokenizing_with


def train_tokens(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    texts: Iterable[str],
    *,
    name: str = "new",
    translations: Iterable[str] | None = None,
    keep: Iterable[str] | None = None,
    steps: int | None = None,
    lr: float | None = None,
    batch_tokens: int | None = None,
    seed: int = 0,
    checkpoint: File | None = None,
) -> None:
    """Train the rows of new tokens, so that the model reads each as it read its pieces.

    ```py
    lines = Path("german.txt").read_text(encoding="utf-8").splitlines()
    extend_vocabulary(model, tokenizer, lines, 1000)
    train_tokens(model, tokenizer, lines)
    ```

    A model with a language head also learns to write them. With `translations`, a sentence encoder
    learns instead to embed each text where it embedded that text's translation.

    Nothing but the region changes: `requires_grad`, gradients and the training mode are afterwards
    as they were. It trains on the model's devices, with gradient checkpointing if that is enabled,
    and shows its progress on a terminal.

    Args:
        model: A transformers decoder, encoder or encoder-decoder, which may be wrapped or
            quantized, or a `SentenceTransformer`.
        tokenizer: The one that has the new tokens.
        texts: Strings, such as a file's lines, which are read once. Up to 100 passages are taken
            for each token. It warns of tokens that never occur.
        name: The region of rows, as `add_tokens` or `extend_vocabulary` named it.
        translations: For each text, the same in a language that the model knows. The embedding is
            the model's own, with its pooling, dense layers and prompts.
        keep: Texts on which the model should stay as it is. A decoder also writes its own.
        steps: How many steps to take. The default grows with the number of tokens.
        lr: The peak learning rate. The default follows the spread of each table's values.
        batch_tokens: The most tokens that go through the model at once, though a passage is never
            divided. Fewer need less memory, and change the result only by rounding.
        seed: Decides the order of the passages, and all else that is drawn.
        checkpoint: A file that gets the state of the run twice a minute. The same call on the same
            starting rows goes on from there, and any other call starts anew. Delete it afterwards.

    Raises:
        SliceError: If there is no such region, the tokenizer lacks its tokens or is written in
            Python, or the texts hold none of them; if the model is sharded or does not run on
            text alone; if `translations` are not one for each text, or the model is no sentence
            encoder; or if the loss is not finite, in which case the rows are left as they were.
    """
    _check_settings(steps, lr, batch_tokens)
    file = None if checkpoint is None else as_path(checkpoint)
    _check_tokenizer(tokenizer)
    region = TokenRegion(model, tokenizer, name)
    objective: loop.Objective
    with contextlib.ExitStack() as stack:
        if translations is None:
            causal = is_causal(region.vocabulary.base)
            cls = DecoderDistillation if causal and region.table("head") else Distillation
            objective = cls(region, texts, keep, causal, seed)
        else:
            encoder = sentence_encoder(model)
            objective = Translation(encoder, region, texts, translations, keep, seed)
            stack.enter_context(tokenizing_with(encoder, region.new))  # it may have its own
        stack.enter_context(training_only(model, region.leaves.values()))
        loop.train(objective, steps, lr, batch_tokens, file)


def check_trainable(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase, has_translations: bool
) -> None:
    """Raise now what `train_tokens` would about this model, before any tokens are learned."""
    _check_tokenizer(tokenizer)
    if has_translations:
        sentence_encoder(model)
    else:
        is_causal(transformer_in(model))


def _check_tokenizer(tokenizer: PreTrainedTokenizerBase) -> None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SliceError(
            f"this {type(tokenizer).__name__} is {kind_of(tokenizer)}, and does not tell where its "
            "tokens lie in a text. Train the rows in your own loop."
        )


def _check_settings(steps: int | None, lr: float | None, batch_tokens: int | None) -> None:
    for name, count in (("steps", steps), ("batch_tokens", batch_tokens)):
        if count is not None and not (isinstance(count, numbers.Integral) and count > 0):
            raise SliceError(f"{name} is {count!r}. Give a whole number above zero.")
    if lr is not None and not (isinstance(lr, numbers.Real) and 0 < lr < math.inf):
        raise SliceError(f"lr is {lr!r}. Give a number above zero.")
