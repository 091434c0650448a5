"""The tokenizer and the chat template of TRL's trainers, for a model with regions."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from torch import nn
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TrainingArguments

from slicenn.hf._folders.save_folder import Processor, tokenizer_in
from slicenn.hf._model.settings import pretrained_model
from slicenn.hf._model.tables import vocabulary_or_none
from slicenn.hf._vocabulary.tokens import add_tokens

REGION = "template"  # the rows of the tokens that a chat template brings


def default_tokenizer(
    model: nn.Module, args: TrainingArguments | None
) -> PreTrainedTokenizerBase | None:
    """The tokenizer for a trainer that was given none, or None to let TRL load the stock one.

    A model that takes images needs a whole processor, which only the user has.
    """
    vocabulary, pretrained = vocabulary_or_none(model), pretrained_model(model)
    if vocabulary is None or pretrained is None or hasattr(pretrained.config, "vision_config"):
        return None
    tokenizer = vocabulary.tokenizer_for_rows(None)
    if tokenizer is None and _template_source(args) is not None:
        return AutoTokenizer.from_pretrained(pretrained.name_or_path)
    return tokenizer


@contextlib.contextmanager
def cloning_chat_template(
    model: nn.Module, processor: Processor | None, args: TrainingArguments | None
) -> Iterator[None]:
    """Do what `chat_template_path` asks for, and hide that setting from TRL within the block.

    TRL would resize the tables, which a split table refuses and a frozen one leaves frozen. Here
    the template's tokens become a trainable region.
    """
    source, tokenizer = _template_source(args), tokenizer_in(processor)
    pretrained = pretrained_model(model)
    if args is None or source is None or tokenizer is None or pretrained is None:
        yield
        return
    template_tokenizer, known = AutoTokenizer.from_pretrained(source), tokenizer.get_vocab()
    template = template_tokenizer.get_chat_template()
    if missing := [
        t for t in template_tokenizer.added_tokens_decoder.values() if t.content not in known
    ]:
        add_tokens(model, tokenizer, missing, name=REGION)
    for holder in (tokenizer, processor):
        holder.chat_template = template  # type: ignore[union-attr]
    tokenizer.eos_token = template_tokenizer.eos_token
    pretrained.config.get_text_config().eos_token_id = tokenizer.eos_token_id
    if pretrained.can_generate():
        pretrained.generation_config.eos_token_id = tokenizer.eos_token_id
    args.chat_template_path = None
    try:
        yield
    finally:
        args.chat_template_path = source


def _template_source(args: TrainingArguments | None) -> str | None:
    """The tokenizer whose template TRL is to clone. A Jinja file brings no tokens."""
    path = getattr(args, "chat_template_path", None)
    is_jinja = path is not None and os.path.isfile(path) and str(path).endswith((".jinja", ".j2"))
    return None if is_jinja else path
