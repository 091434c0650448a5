"""Tiny checkpoints with the files, tensor names and config keys that their makers publish."""

import json

import safetensors.torch
import torch
import transformers as tf

from tests.hf.models import IDS, WORDS, tiny_tokenizer

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2}
TEXT = {**SIZES, **IDS, "vocab_size": WORDS, "initializer_range": 0.3}
DECODER = {**TEXT, "num_key_value_heads": 1, "head_dim": 8, "max_position_embeddings": 64}
DECODER |= {"rms_norm_eps": 1e-6, "rope_theta": 100.0}
WHISPER = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
WHISPER |= {key.replace("encoder", "decoder"): value for key, value in WHISPER.items()}
CONFIGS = {
    "decoder": {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        **DECODER,
        "query_pre_attn_scalar": 8,
        "rope_local_base_freq": 10.0,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 32,
        "sliding_window_pattern": 2,
    },
    "experts": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        **DECODER,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "moe_intermediate_size": 12,
        "norm_topk_prob": True,
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "rope_scaling": None,
        "tie_word_embeddings": False,
    },
    "vision": {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "image_token_index": WORDS - 1,
        "text_config": {"model_type": "llama", **DECODER},
        "vision_config": {
            "model_type": "clip_vision_model",
            "image_size": 8,
            "patch_size": 4,
            **SIZES,
        },
    },
    "encoder": {"architectures": ["BertModel"], "model_type": "bert", **TEXT},
    "pretrained": {"architectures": ["BertForMaskedLM"], "model_type": "bert", **TEXT},
    "speech": {
        "architectures": ["WhisperForConditionalGeneration"],
        "model_type": "whisper",
        **WHISPER,
        **IDS,
        "begin_suppress_tokens": [2],
        "d_model": 16,
        "decoder_start_token_id": 1,
        "max_source_positions": 50,
        "num_mel_bins": 8,
        "suppress_tokens": [40],
        "vocab_size": WORDS,
    },
}
MODULES = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Dense", "2_Dense")]
MODULES += [("Normalize", "3_Normalize")]
FILES = {
    "vision": {
        "preprocessor_config.json": {
            "image_processor_type": "CLIPImageProcessor",
            "processor_class": "LlavaProcessor",
            "crop_size": {"height": 8, "width": 8},
            "size": {"shortest_edge": 8},
        },
        "processor_config.json": {
            "processor_class": "LlavaProcessor",
            "image_token": f"w{WORDS - 1}",
            "num_additional_image_tokens": 1,
            "patch_size": 4,
            "vision_feature_select_strategy": "default",
        },
    },
    "encoder": {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, path) in enumerate(MODULES)
        ],
        "config_sentence_transformers.json": {"prompts": {"q": "w7 "}, "default_prompt_name": "q"},
        "sentence_bert_config.json": {"max_seq_length": 6, "do_lower_case": False},
        "1_Pooling/config.json": {
            "word_embedding_dimension": 16,
            "pooling_mode_cls_token": True,
            "pooling_mode_mean_tokens": False,
        },
        "2_Dense/config.json": {
            "in_features": 16,
            "out_features": 6,
            "bias": True,
            "activation_function": "torch.nn.modules.activation.Tanh",
        },
    },
    "speech": {
        "preprocessor_config.json": {
            "feature_extractor_type": "WhisperFeatureExtractor",
            "chunk_length": 1,
            "feature_size": 8,
        },
    },
}
STALE_FILES = ["pytorch_model.bin", "tf_model.h5", "model.fp16.safetensors", "model-q4.gguf"]
STALE_FILES += ["onnx/model.onnx", "onnx/tokenizer.json", "original/consolidated.00.pth"]


def publish(kind, folder, dtype="float32", **save_options):
    """Write the checkpoint of that kind. bert-base-uncased's has a pooler that its class lacks."""
    fields = CONFIGS[kind] | {"torch_dtype": dtype, "transformers_version": "4.50.0"}
    name = "BertForPreTraining" if kind == "pretrained" else fields["architectures"][0]
    cls = getattr(tf, name)
    torch.manual_seed(0)
    model = cls(cls.config_class.from_dict(json.loads(json.dumps(fields))))
    model.to(getattr(torch, dtype)).save_pretrained(folder, **save_options)
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"})
    if kind == "vision":
        tokenizer.add_tokens([f"w{WORDS - 1}"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    texts = {name: json.dumps(body) for name, body in FILES.get(kind, {}).items()}
    texts |= {"config.json": json.dumps(fields), "LICENSE": "Apache", "README.md": "# Theirs"}
    for name, text in (texts | dict.fromkeys(STALE_FILES, "stale")).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    if kind == "encoder":
        dense = {"linear.weight": torch.randn(6, 16) / 4, "linear.bias": torch.randn(6)}
        safetensors.torch.save_file(dense, folder / "2_Dense/model.safetensors")
    return folder


def stored_tensors(folder):
    """Each tensor of the folder's model, and the name of its file."""
    files = (file for file in folder.glob("model*.safetensors") if file.name not in STALE_FILES)
    return {k: (f.name, t) for f in files for k, t in safetensors.torch.load_file(f).items()}
