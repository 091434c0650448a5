"""`trim_vocabulary`: removing the tokens that a corpus's languages do not need."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from slicenn._core.errors import SliceError, listing
from slicenn._core.folders.hub import first_line
from slicenn._core.tables.add import check_count
from slicenn._core.tokenizer import renumbering, trimming
from slicenn._core.tokenizer.additions import vocabulary_of
from slicenn._core.tokenizer.aliases import Json, Tokenizer
from slicenn._core.tokenizer.texts import each_text
from slicenn.hf._model.running import SAMPLE_TOKENS, Sample, main_output, within_rounding
from slicenn.hf._model.settings import sentence_model
from slicenn.hf._model.tables import Vocabulary
from slicenn.hf._model.vocab_sizes import shapes_with
from slicenn.hf._vocabulary.cutting import Cutter

_MOST_PADDING = 2048  # spare rows that any table may have; a long one may have a tenth


def trim_vocabulary(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    texts: Iterable[str],
    *,
    keep: Iterable[str | int] = (),
    min_count: int = 0,
    size: int | None = None,
) -> list[int]:
    """Remove tokens from the tokenizer, and their rows from the embedding matrix and the head.

    ```py
    with open("german.txt", encoding="utf-8") as lines:
        old_ids = trim_vocabulary(model, tokenizer, lines)
    export_merged(model, tokenizer, "small")
    ```

    By default it removes only the tokens of scripts that `texts` are not written in, so other text
    in those languages splits as before. Latin always stays, since names need it. Another script
    stays if its words have a thousandth of the letters. `size` and `min_count` cut further, and
    then other text may split otherwise, which changes the model's outputs.

    Special and added tokens stay, and so do bytes and single characters, the parents of kept
    merges, the words of the chat template and of the model's prompts, and tokens that a config
    names. So whatever could be encoded still can. Tokens keep their order, and every id in the
    config, the generation config and the tokenizer follows.

    The result is a stock model, and a new base that has no name. Export it and open that
    folder before you train, so that `save` has a checkpoint to name. Make any optimizer, pipeline
    or processor anew, since they hold the old tables or ids.

    Args:
        model: A transformers model or a `SentenceTransformer`, without regions or adapters.
            Changed in place.
        tokenizer: BPE, WordPiece or Unigram. Changed in place.
        texts: Strings, such as a file's lines. They are read once.
        keep: More tokens to keep, as ids or strings. A string keeps the token that is spelled so,
            and those that it encodes to.
        min_count: How often the texts must use a token. With 1, they split as before: alone, as
            the lines of a file, and after a space. With 0, unused tokens may stay too.
        size: The most tokens to keep: first those that must stay, then the texts' by frequency,
            and with `min_count=0` then the tokenizer's likeliest others, the texts' scripts first.

    Returns:
        The old id of each token that stays, in the order of the new ids.

    Raises:
        SliceError: If the texts are empty; if `size` is less than what must stay; if the tokenizer
            is of another kind, or not the model's; if the model has regions or an adapter, or its
            tables are quantized or distributed; or if it would compute something else with the new
            ids.
    """
    check_count("min_count", min_count, 0)
    if size is not None:
        check_count("size", size, 1)
    plan = TrimPlan(model, tokenizer, keep, size)
    plan.cutter.check_tables()
    ranking = plan.selector.rank(plan.selector.count(each_text(texts)))
    kept = sorted(plan.selector.select(ranking, min_count, size))
    plan.apply(kept)
    return kept


class TrimPlan:
    """Finds the tokens that must stay, and refuses a smaller `size`. Only `apply` needs weights."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Tokenizer,
        keep: Iterable[str | int] = (),
        size: int | None = None,
    ) -> None:
        token_count = max(vocabulary_of(tokenizer).values()) + 1
        self.model, self.tokenizer, self.vocabulary = model, tokenizer, Vocabulary(model, tokenizer)
        self.cutter = Cutter(self.vocabulary)
        # A SentenceTransformer has a tokenizer inside, which must follow if it is another object.
        inner = getattr(sentence_model(model), "tokenizer", tokenizer)
        if inner is not tokenizer and vocabulary_of(inner) != vocabulary_of(tokenizer):
            raise SliceError("the model holds another tokenizer. Pass model.tokenizer.")
        self._states = {t: renumbering.state_of(t) for t in {tokenizer, inner}}
        state = self._states[inner]
        _check_belongs(state, token_count, self.vocabulary.size)
        id_count = max(token_count, self.vocabulary.size)
        ids, strings = trimming.parse_keep(keep, id_count)
        needed = self.cutter.needed_ids()
        self._extra_rows = sorted(row for row in needed if row >= id_count)  # they are no tokens
        self._special = needed | renumbering.listed_ids(state)
        ids |= needed.difference(self._extra_rows)
        self.selector = trimming.TokenSelector(inner, state, ids, strings + self.cutter.prompts())
        if size is not None and size < (least := len(self.selector.required)):
            raise SliceError(
                f"a size of {size:,} is too small: the special tokens, the single characters and "
                f"what you asked to keep must stay. The least is {least:,}."
            )

    def apply(self, kept: list[int]) -> None:
        """Cut the model and the tokenizer to the sorted ids `kept`, or fail and change nothing."""
        vocabulary, rows = self.vocabulary, kept + self._extra_rows
        new_ids = {old: new for new, old in enumerate(rows)}
        states = {t: renumbering.renumbered(state, new_ids) for t, state in self._states.items()}
        # A special token may need more than its id: an image's needs an image.
        ordinary = [old for old in kept if old < vocabulary.size and old not in self._special]
        tables = {table.weight.path: table.weight.first_leaf for table in vocabulary.tables}
        is_inference = any(table.is_inference() for table in tables.values())
        with torch.inference_mode(is_inference), contextlib.ExitStack() as undo:
            with _checking_outputs(vocabulary.base, torch.tensor(rows), ordinary):
                self.cutter.cut(rows, undo)
            for tokenizer, state in states.items():
                renumbering.commit(tokenizer, state, new_ids)
            undo.pop_all()
        self.cutter.reset_base_record(tables)


@contextlib.contextmanager
def _checking_outputs(model: PreTrainedModel, kept: Tensor, ordinary: list[int]) -> Iterator[None]:
    """Refuse a model that computes or reopens otherwise once the block has cut it to `kept`.

    No setting tells that a model's code hashes its ids, or has some written into it. Running it on
    some of the ids `ordinary` does.
    """
    refusal, reopened = f"a {type(model).__name__} cannot be trimmed", not _shape_mismatches(model)
    picks = torch.linspace(len(ordinary) - 1, 0, SAMPLE_TOKENS).long().tolist()
    sample = Sample.of(model, [ordinary[i] for i in picks]) if ordinary else None
    yield
    if reopened and (paths := _shape_mismatches(model)):
        raise SliceError(
            f"{refusal}: from its config it would reopen with other shapes at {listing(paths, 3)}."
        )
    if sample is None:  # it needs other inputs, so only its settings can be checked
        return
    inputs, before = dict(sample.inputs), sample.output
    for name in inputs.keys() & {"input_ids", "decoder_input_ids"}:
        inputs[name] = torch.searchsorted(kept, inputs[name].cpu()).to(inputs[name])
    try:
        after = main_output(model, inputs)
    except Exception as error:
        raise SliceError(f"{refusal}: it would no longer run ({first_line(error)}).") from error
    if before.shape != after.shape:  # they are logits, which some heads have normalized
        before, after = before[..., kept[: after.shape[-1]]].log_softmax(-1), after.log_softmax(-1)
    if not within_rounding(after, before, model.dtype):
        raise SliceError(
            f"{refusal}: it computes with the ids themselves, and would give other outputs once "
            "they have changed."
        )


def _shape_mismatches(model: PreTrainedModel) -> list[str]:
    """The paths at which a model that is built from the config has parameters of another shape."""
    built, parameters = shapes_with(model, {}), model.named_parameters(remove_duplicate=False)
    return [path for path, parameter in parameters if built.get(path) != tuple(parameter.shape)]


def _check_belongs(state: Json, token_count: int, rows: int) -> None:
    """Refuse another model's tokenizer, or one that was trimmed with another model already."""
    added = {token["id"] for token in state["added_tokens"]}
    last = max(renumbering.model_tokens(state["model"]).keys() - added, default=0)
    if last >= rows or rows - token_count > max(_MOST_PADDING, rows // 10):
        raise SliceError(
            f"the tokenizer has {token_count:,} tokens, and the model has rows for {rows:,}. Pass "
            "the model's own tokenizer, as it was before any trimming."
        )
