"""The jobs that a model does on text: writing, embedding and labelling.

A job's results hold no token ids, so they can be compared after the vocabulary has changed.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BatchEncoding, PreTrainedModel, PreTrainedTokenizerBase

from slicenn.hf._evaluation.scores import batches, padded
from slicenn.hf._model.running import input_device
from slicenn.hf._model.settings import pretrained_model, sentence_model

Task = Literal["write", "embed", "classify", "tag", "rank", "answer"]

_CANDIDATES = 2  # lines that a reranker chooses from


def transformer_in(model: nn.Module) -> PreTrainedModel:
    """The transformers model that `model` is, wraps or starts with."""
    modules = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return pretrained_model(model) or next(modules)


def task_of(model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> Task | None:
    """What a model does with text, as a forward pass shows. None if it needs more than text.

    An encoder with no head, or with only the head that pretrained it, embeds.
    """
    if sentence_model(model) is not None:
        return "embed"
    transformer = transformer_in(model)
    if transformer.main_input_name != "input_ids":
        return None
    if transformer.can_generate():
        return "write"
    try:
        _, _, outputs = next(_forward(transformer, tokenizer, ["a text"]))
    except (ValueError, AttributeError, TypeError):  # as when CLIP gets no image
        return None
    if "start_logits" in outputs:
        return "answer"
    if "logits" not in outputs or transformer.get_output_embeddings() is not None:
        return "embed"
    if outputs["logits"].dim() == 2:
        return "tag" if hasattr(tokenizer, "backend_tokenizer") else "embed"
    return "rank" if len(outputs["logits"]) == 1 else "classify"


def max_length(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int:
    """The most tokens that the model reads. RoBERTa keeps two of its positions for padding."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    return min(tokenizer.model_max_length, positions - 2 if positions > 2 else 512)


def embed(model: nn.Module, tokenizer: PreTrainedTokenizerBase, lines: Sequence[str]) -> Tensor:
    """A unit vector for each line: a `SentenceTransformer`'s, or the mean last hidden state."""
    if sentence_model(model) is not None:
        vectors = model.encode(list(lines), convert_to_tensor=True, show_progress_bar=False)  # type: ignore[operator]
    else:
        transformer, rows = transformer_in(model), {}
        encoder = transformer.base_model if transformer.get_output_embeddings() else transformer
        for index, encoding, outputs in _forward(encoder, tokenizer, lines):
            states = next(iter(outputs.values()))  # a vector, if the model pools by itself
            rows[index] = states[: len(encoding.input_ids)].mean(0) if states.dim() > 1 else states
        vectors = torch.stack([rows[index] for index in range(len(lines))])
    return F.normalize(vectors.float().cpu())


def labels(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase, task: Task, lines: Sequence[str]
) -> list[object]:
    """For each line its class, its words' tags, or the result of a query made from its start.

    A reranker picks the better of the next two lines. A reader marks a word in the line itself.
    """
    transformer, results = transformer_in(model), dict[int, object]()
    queries = [first_half(line) for line in lines]
    if task == "rank":
        pairs = [(i, (i + k) % len(lines)) for i in range(len(lines)) for k in (1, _CANDIDATES)]
        rows = _forward(
            transformer, tokenizer, [queries[i] for i, _ in pairs], [lines[j] for _, j in pairs]
        )
        scores = {index: float(outputs["logits"]) for index, _, outputs in rows}
        return [scores[i] > scores[i + 1] for i in range(0, len(pairs), _CANDIDATES)]
    inputs = (queries, lines) if task == "answer" else (lines, None)
    for index, encoding, outputs in _forward(transformer, tokenizer, *inputs):
        if task == "classify":
            results[index] = int(outputs["logits"].argmax())
            continue
        # A word is judged at its first token, wherever the tokenizer now splits it.
        starts = (word.start() for word in re.finditer(r"\S+", lines[index]))
        tokens = (encoding.char_to_token(0, start, int(task == "answer")) for start in starts)
        logits = outputs["start_logits" if task == "answer" else "logits"]
        by_word = logits[[token for token in tokens if token is not None]]
        results[index] = by_word.argmax(-1).tolist() if len(by_word) else None
    return [results[index] for index in range(len(lines))]


def first_half(line: str) -> str:
    """The start of a line, up to the end of a word if it has several."""
    half = line[: math.ceil(len(line) / 2)]
    return half.rpartition(" ")[0].rstrip() or half


@torch.no_grad()
def _forward(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    lines: Sequence[str],
    second_lines: Sequence[str] | None = None,
) -> Iterator[tuple[int, BatchEncoding, Mapping[str, Tensor]]]:
    """Run an encoder in batches. Yields each line's index, its encoding and its outputs."""
    limit, device = max_length(model, tokenizer), input_device(model)
    texts = itertools.zip_longest(lines, second_lines or ())
    encodings = [tokenizer(*pair, truncation=True, max_length=limit) for pair in texts]
    # A decoder with a classifier finds the end of a text by its padding token, if it has one.
    pad_id = getattr(model.config, "pad_token_id", None)
    groups = batches(range(len(lines)), lambda index: len(encodings[index].input_ids))
    for group in [[index] for index in range(len(lines))] if pad_id is None else groups:
        ids, mask = padded([encodings[index].input_ids for index in group], device)
        inputs = {"input_ids": ids.masked_fill(mask == 0, pad_id or 0), "attention_mask": mask}
        if second_lines and "token_type_ids" in encodings[0]:
            inputs["token_type_ids"], _ = padded(
                [encodings[i].token_type_ids for i in group], device
            )
        outputs = model(**inputs, return_dict=True)
        tensors = {
            k: v.float().cpu() for k, v in outputs.items() if isinstance(v, Tensor) and v.dim()
        }
        for row, index in enumerate(group):
            yield index, encodings[index], {name: values[row] for name, values in tensors.items()}
