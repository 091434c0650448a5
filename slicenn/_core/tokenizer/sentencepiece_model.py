"""Saving a tokenizer so that other programs read it as it is, with its SentencePiece model.

llama.cpp's converter reads that model in place of tokenizer.json. transformers 5 does not write it,
and transformers 4 copies the checkpoint's, whatever has become of the vocabulary.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from slicenn._core.errors import needs_extra
from slicenn._core.tokenizer.aliases import Json, Processor, Tokenizer
from slicenn._core.tokenizer.subwords import BYTE_TOKEN

if TYPE_CHECKING:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

_MODEL_FILES = (
    *("tokenizer.model", "spiece.model", "spm.model"),
    *("sentencepiece.model", "sentencepiece.bpe.model"),
)


def write_tokenizer(processor: Processor, folder: Path, base_folder: Path | None = None) -> None:
    """Save a tokenizer or processor, with its vocabulary in the base's formats too."""
    processor.save_pretrained(folder)
    tokenizer = getattr(processor, "tokenizer", processor)
    if not hasattr(tokenizer, "backend_tokenizer"):  # one written in Python saves all its files
        return
    sources = [Path(source) for source in (base_folder, tokenizer.name_or_path, folder) if source]
    for name in _MODEL_FILES:
        if model := next(filter(None, (_parse(source / name) for source in sources)), None):
            (folder / name).write_bytes(_rewritten(model, tokenizer).SerializeToString())
    if base_folder and any((base_folder / name).is_file() for name in ("vocab.txt", "merges.txt")):
        tokenizer.backend_tokenizer.model.save(str(folder))
    _respell_config(tokenizer, folder)


def lacks_model(tokenizer: Tokenizer, folder: Path) -> bool:
    """Whether this is a BPE as Llama 2's, and the folder's SentencePiece model is lost or stale."""
    subwords = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    if not getattr(subwords, "byte_fallback", False):
        return False
    model = _parse(folder / _MODEL_FILES[0])
    pieces = [] if model is None else [piece.piece for piece in model.pieces]
    return not tokenizer.get_vocab().keys() <= {*pieces, *tokenizer.get_added_vocab()}


def write_missing_model(tokenizer: Tokenizer, folder: Path) -> None:
    """Write the model that `lacks_model` asks for, beside the saved tokenizer."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    empty = ModelProto(
        trainer_spec={"model_type": "BPE", "byte_fallback": True},
        normalizer_spec={"remove_extra_whitespaces": False},
    )
    (folder / _MODEL_FILES[0]).write_bytes(_rewritten(empty, tokenizer).SerializeToString())
    _respell_config(tokenizer, folder)


def _rewritten(model: ModelProto, tokenizer: Tokenizer) -> ModelProto:
    """The model with the tokenizer's tokens. Old pieces keep their types."""
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    old = {piece.piece: piece for piece in model.pieces}
    added = {token["content"]: token["special"] for token in state["added_tokens"]}
    scores = _scores(state["model"], {content: piece.score for content, piece in old.items()})
    tokens, Piece = _tokens_in_order(tokenizer, model), model.SentencePiece
    pieces, known = [], set(tokens)
    for number, content in enumerate(tokens):
        piece = Piece(piece=content or f"<unused id {number}>", score=scores.get(content, 0.0))
        if content in old and old[content].type != Piece.NORMAL:
            piece = old[content]
        elif content is None:
            piece.type = Piece.UNUSED
        elif content == tokenizer.unk_token and not old:
            piece.type = Piece.UNKNOWN
        elif model.trainer_spec.byte_fallback and BYTE_TOKEN.fullmatch(content):
            piece.type = Piece.BYTE
        elif content in added:
            piece.type = Piece.CONTROL if added[content] else Piece.USER_DEFINED
            if (escaped := content.replace(" ", "▁")) not in known:
                piece.piece = escaped
        pieces.append(piece)

    ids, spec = {piece.piece: number for number, piece in enumerate(pieces)}, model.trainer_spec
    result = type(model)(
        pieces=pieces,
        trainer_spec=spec,
        normalizer_spec=model.normalizer_spec,
        denormalizer_spec=model.denormalizer_spec,
    )
    result.trainer_spec.vocab_size = len(pieces)
    for field in ("unk_id", "bos_id", "eos_id", "pad_id"):
        if 0 <= getattr(spec, field) < len(model.pieces):
            content = model.pieces[getattr(spec, field)].piece
            setattr(result.trainer_spec, field, ids.get(content, -1))
    return result


def _parse(file: Path) -> ModelProto | None:
    """None if the file is no SentencePiece model. Llama 3's `tokenizer.model` is tiktoken's."""
    if not file.is_file():
        return None
    with needs_extra("hf"):
        from google.protobuf.message import DecodeError
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

    try:
        model = ModelProto.FromString(file.read_bytes())
    except DecodeError:
        return None
    return model if model.pieces else None


def _tokens_in_order(tokenizer: Tokenizer, model: ModelProto) -> list[str | None]:
    """The tokens by id, with None for an id that has no token.

    XLM-R and others put special tokens of their own in place of the model's first pieces, and
    shift all later ids. Readers of the file undo that shift, so it keeps those first pieces.
    """
    vocabulary = tokenizer.get_vocab()
    by_id = {number: content for content, number in vocabulary.items()}
    tokens = [by_id.get(number) for number in range(max(by_id) + 1)]
    contents, unknown = [piece.piece for piece in model.pieces], model.trainer_spec.unk_id
    if not contents or vocabulary.get(contents[unknown]) == unknown:
        return tokens
    count = next(n for n, piece in enumerate(model.pieces) if piece.type == piece.NORMAL)
    head, rest = contents[:count], set(contents[count:])
    start = next((n for n, content in enumerate(tokens) if content in rest), len(tokens))
    return [*head, *(None if content in head else content for content in tokens[start:])]


def _scores(model: Json, old_scores: dict[str, float]) -> dict[str | None, float]:
    """The score of each piece, for the model in a tokenizer.json.

    SentencePiece's BPE has no merges: it joins the two neighbours that make the piece with the
    highest score. So scores must fall in the order of the merges, and the old ones stay if they do.
    """
    if model["type"] == "Unigram":
        return dict(model["vocab"])
    scores: dict[str | None, float] = dict(old_scores.items())
    last = 0.0
    for content in dict.fromkeys(map("".join, model.get("merges", ()))):
        if scores.get(content, np.inf) > last:
            # Mistral's lowest score is -1e9, where a 32-bit float cannot step by one.
            scores[content] = last - max(1.0, float(np.spacing(np.float32(-last))))
        last = scores[content]
    return scores


def _respell_config(tokenizer: Tokenizer, folder: Path) -> None:
    """Spell tokenizer_config.json as transformers 4 does, which cannot open what 5 writes."""
    file = folder / "tokenizer_config.json"
    config = json.loads(file.read_bytes())
    config = {key: config[key] for key in config if key not in ("is_local", "local_files_only")}
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    # A converter that reads the SentencePiece model takes the added tokens from here.
    if any((folder / name).is_file() for name in _MODEL_FILES):
        added = tokenizer.added_tokens_decoder.items()
        config["added_tokens_decoder"] = {number: token.__getstate__() for number, token in added}
    file.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
