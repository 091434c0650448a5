"""Model configs as JSON: what changed in one, and how other programs need it spelled."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping

from slicenn._core.architectures import LOCAL_ROPE_MODELS, is_token_id_field, is_vocab_size_field
from slicenn._core.elements import Shape
from slicenn._core.tokenizer.aliases import Json

# A folder neither records nor sets these fields. Some describe the base's files, and the others
# make a library fetch or run code.
_NOT_SETTINGS = frozenset(
    {
        "architectures",
        "attn_implementation",
        "auto_map",
        "custom_generate",
        "custom_pipelines",
        "dtype",
        "experts_implementation",
        "model_file",
        "model_type",
        "name_or_path",
        "quantization",
        "quantization_config",
        "torch_dtype",
        "transformers_version",
        "transformers_weights",
        "trust_remote_code",
    }
)


def diff_config(before: Mapping[str, object], after: Mapping[str, object]) -> Json:
    """The settings of `after` that `before` lacks or has otherwise, nested configs included."""
    changes: Json = {}
    old = as_json(before)
    for name, value in settings(as_json(after)).items():
        if isinstance(value, dict) and _is_nested(name, old.get(name)):
            if inner := diff_config(old[name], value):
                changes[name] = inner
        elif old.get(name) != value:
            changes[name] = value
    return changes


def apply_diff(before: Json, changes: Json) -> Json:
    """`before` with the result of `diff_config` applied."""
    after = dict(before)
    for name, value in settings(changes).items():
        is_nested = isinstance(value, dict) and _is_nested(name, before.get(name))
        after[name] = apply_diff(before[name], value) if is_nested else value
    # transformers 4 and mlx-lm record these at the top, where transformers 5 would not look.
    if "rope_theta" in (after.get("rope_parameters") or {}) and "rope_parameters" not in changes:
        rope = {**after["rope_parameters"], **(changes.get("rope_scaling") or {})}
        after["rope_parameters"] = rope | {
            "rope_theta": changes.get("rope_theta", rope["rope_theta"])
        }
    return after


def settings(config: Json) -> Json:
    """A config without its private fields, and without those that a folder may not set."""
    return {
        name: settings(value) if isinstance(value, dict) and name != "label2id" else value
        for name, value in config.items()
        if name not in _NOT_SETTINGS and not name.startswith("_")
    }


def as_json(config: Mapping[str, object]) -> Json:
    """A config as a file would give it back, with lists for tuples and strings for keys."""
    return json.loads(json.dumps(config, default=str))


def with_flat_rope(config: Json) -> Json:
    """Repeat `rope_parameters`, which transformers 5 writes, in the fields that came before it.

    mlx-lm and transformers 4 read only those, and would take their defaults in silence.
    """
    flat = {name: with_flat_rope(v) if _is_nested(name, v) else v for name, v in config.items()}
    rope = config.get("rope_parameters") or {}
    if str(config.get("model_type")).startswith(LOCAL_ROPE_MODELS) and "full_attention" in rope:
        flat["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if "rope_theta" in rope:
        flat |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        if rope.get("rope_type", "default") != "default":
            flat["rope_scaling"] = {key: v for key, v in rope.items() if key != "rope_theta"}
    return flat


def before_growth(
    changes: Json, vocab_size: int | None, shapes: Iterable[tuple[Shape, Shape]] = ()
) -> Json:
    """The changes that a base can be built with, before its tokens are added and its weights grow.

    `shapes` has the shape of each weight in the base, and the shape that it grows to.
    """
    pairs = (pair for before, after in shapes for pair in zip(before, after, strict=False))
    first_lengths = {last: first for first, last in pairs if last != first}

    def put_back(fields: Json) -> Json:
        result = dict(fields)
        for name, value in fields.items():
            is_id = is_token_id_field(name) and isinstance(value, int)
            if is_vocab_size_field(name) or (is_id and value >= (vocab_size or 0)):
                del result[name]
            elif name == "id2label" and len(value) in first_lengths:
                result[name] = dict(list(value.items())[: first_lengths[len(value)]])
                result["label2id"] = {label: int(number) for number, label in result[name].items()}
            elif _is_nested(name, value):
                result[name] = put_back(value)
            elif type(value) is int:
                result[name] = first_lengths.get(value, value)
        return result

    return put_back(changes)


def _is_nested(name: str, value: object) -> bool:
    """Whether a field is a config of its own, and not a plain dict such as `id2label`."""
    if not isinstance(value, dict):
        return False
    return "model_type" in value or name.endswith("_config") or name in ("encoder", "decoder")
