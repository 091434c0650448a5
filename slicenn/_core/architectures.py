"""What slicenn knows of model architectures: the names of config fields and layers, and quirks.

Every rule about a field's name or a model's type is here. The rest of the package learns about a
model by looking at its tensors, or by running it.
"""

from __future__ import annotations

import re

from slicenn._core.errors import listing

# Config fields

_TOKEN_ID_FIELD = re.compile(
    r"""
      \w*token_(ids?|index|idx)
    | (bos|eos|pad|unk|mask)_index | padding_idx
    | (\w+_)?(start|end|newline|patch|subpatch|loc|low_res)_id
    | (bad|force)_words_ids | forced_decoder_ids | sequence_bias | (begin_)?suppress_tokens
    | (lang|task)_to_id
    """,
    re.VERBOSE,
)
_NOT_TEXT_VOCABULARIES = ("type_vocab", "ngram_vocab", "entity_vocab")


def is_token_id_field(name: str) -> bool:
    """Whether a config field or a module's attribute is a token id, or holds some."""
    return _TOKEN_ID_FIELD.fullmatch(name) is not None


def is_vocab_size_field(name: str) -> bool:
    """Whether a config field or a module's attribute is the number of tokens of text."""
    is_size = "vocab_size" in name or name in ("n_words", "n_token")
    return is_size and not any(other in name for other in _NOT_TEXT_VOCABULARIES)


def is_set_by_caller(name: str) -> bool:
    """Whether a config field follows the tokenizer or the task, and not how the layers compute."""
    of_the_task = name in ("id2label", "label2id", "problem_type", "use_cache")
    return of_the_task or is_token_id_field(name) or is_vocab_size_field(name)


def shows_only_in_long_texts(name: str) -> bool:
    """Whether a change to a config field may leave the outputs for a short sample as they are."""
    return re.search("rope|window|chunk|layer_types", name) is not None


# Layers' names

LM_HEADS = ("lm_head", "embed_out", "output", "head")
TASK_HEADS = ("classifier", "score", "qa_outputs")
# PEFT's models for these tasks expect the adapter to hold a copy of each of these modules.
PEFT_TASK_CLASSES = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
PEFT_TASK_HEADS = frozenset({*TASK_HEADS, "pre_classifier"})
PER_LAYER_EMBEDDING = "embed_tokens_per_layer"  # Gemma's, which may be shorter than the vocabulary
# mlx-lm's models have no accessor for these layers, but keep to a few names. The likeliest lead.
MLX_HEADS = (*LM_HEADS, "ff_out")
MLX_EMBEDDINGS = (
    "embed_tokens",
    "wte",
    "word_embeddings",
    "tok_embeddings",
    "token_embeddings",
    "embed_in",
    "embeddings",
    "embedding",
    "embed",
    PER_LAYER_EMBEDDING,
)


def is_head(module_path: str) -> bool:
    """Whether a layer is a model's output head. Inside a numbered block, "output" is none."""
    names = module_path.split(".")
    return names[-1] in (*LM_HEADS, *TASK_HEADS) and not any(map(str.isdecimal, names))


# Quirks

EXPERT_ROUTES = "tid2eid"  # DeepSeek-V4's buffer of the experts for each token
PER_TOKEN_BUFFERS = (EXPERT_ROUTES, "weight_integer")  # the second is I-BERT's cached embedding
HASHES_IDS = "ngram_vocab_size_ratio"  # LongCat hashes ids by the vocabulary's size
EXTRA_TABLE_SIZE = "num_additional_embeddings"  # Idefics keeps its last tokens in a second table
UNPADDED_SIZE = "unpadded_vocab_size"  # Inkling cuts its logits off after this many tokens
LOCAL_ROPE_MODELS = "gemma3"  # these types' makers give sliding layers `rope_local_base_freq`
RESCALES_IN_FORWARD = "layers_are_rescaled"  # a forward pass of RWKV changes its weights in place
# With these fields, a model takes a range of ids for the codes of images or sounds.
ID_RANGE_FIELDS = ("vocab_offset", "vocabulary_map", "additional_vocab_size")
LAST_ID_BEFORE_TIMESTAMPS = "no_timestamps_token_id"  # Whisper's
LANGUAGE_TOKEN = re.compile(r"<\|[a-z]{2,3}([-_]\w+)?\|>")  # as in Whisper's `lang_to_id`

# With this `eos_token_id`, CLIP and its like pool a text at its largest id, and not at that token.
LEGACY_END_ID = 2
_CLIP_LIKE = ("clip_text_model", "clipseg_text_model", "groupvit_text_model")
_POOLS_AT_LARGEST_ID = (
    "pools its text at the largest id, which is now a new token and not the end of the text. "
    "Pool last_hidden_state at the end token yourself"
)
_MISREADINGS = {
    "owlvit_text_model": _POOLS_AT_LARGEST_ID,
    "owlv2_text_model": _POOLS_AT_LARGEST_ID,
    "xclip_text_model": _POOLS_AT_LARGEST_ID,
    "sam3_lite_text_text_model": _POOLS_AT_LARGEST_ID,
    "gemma3n": (
        "takes every id after its text vocabulary for an image or a sound, and ignores its row. "
        "Use the text model alone, or train unused tokens with split_tokens()"
    ),
}


def has_legacy_pooling(model_type: str, end_id: object) -> bool:
    """Whether the model pools at the largest id only because of its `eos_token_id`."""
    return model_type in _CLIP_LIKE and end_id == LEGACY_END_ID


def misreadings(model_type: str, end_id: object, tokens: list[str]) -> list[str]:
    """How a model would misread these new tokens, each to complete "a gemma3n model ...".

    `end_id` is the `eos_token_id` that the model will have once they are added.
    """
    if model_type in _MISREADINGS:
        return [_MISREADINGS[model_type]]
    if has_legacy_pooling(model_type, end_id):
        return [f"{_POOLS_AT_LARGEST_ID}, or first set the tokenizer's eos_token"]
    if model_type != "whisper":
        return []
    problems = []
    if languages := [token for token in tokens if LANGUAGE_TOKEN.fullmatch(token)]:
        problems.append(
            "has a fixed list of languages in transformers, so set_prefix_tokens() cannot name "
            f"{listing(languages, 3)}, and decoding with timestamps takes it for one. Train a "
            "listed language that you do not need in its place, as with "
            "split_tokens(model, ['<|haw|>'], tokenizer=tokenizer)"
        )
    if others := [token for token in tokens if token not in languages]:
        problems.append(
            "takes every id after <|notimestamps|> for a timestamp when it generates or splits "
            f"segments, and so would {listing(others, 3)}. Use such tokens only in a prompt, or "
            "train existing ones with split_tokens()"
        )
    return problems
