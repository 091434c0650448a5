"""Finding the tokens of a transformers model that pretraining never reached."""

from __future__ import annotations

from torch import nn
from transformers import PreTrainedTokenizerBase

from slicenn._core.tokenizer.additions import vocabulary_of
from slicenn.hf._model.tables import Vocabulary


def untrained_tokens(model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Find the tokens whose rows pretraining never reached. It changes nothing.

    Examples:
        >>> from transformers import AutoModelForCausalLM, AutoTokenizer
        >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        >>> ids = untrained_tokens(model, tokenizer)
        >>> " TheNitrome" in map(tokenizer.decode, ids)
        True

    They are typically reserved tokens, a base model's chat markers, and bytes or words that the
    training text lacked. `split_tokens(model, ids, init="mean")` gives them a fresh start.

    A token is found if its row, in the embedding or in the head, nearly coincides with other
    rows, is near zero or the table's mean, or is still random. The rows are judged as they are
    now, so a token drops out once it has trained. A row of unclear state counts as trained: a
    random one of the usual length is found only where all trained rows resemble some other row.

    Args:
        model: A transformers model, which may be wrapped, split or quantized.
        tokenizer: The model's. Spare rows that it has no token for are left out.

    Returns:
        The ids, in ascending order.

    Raises:
        SliceError: If the model's tables cannot be found, or have no values.
    """
    ids = set(vocabulary_of(tokenizer).values())
    return [i for i in Vocabulary(model, tokenizer).untrained_ids(tokenizer) if i in ids]
