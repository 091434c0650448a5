"""Tiny models of many architectures, a tokenizer for them, and ways to run them."""

import copy
import functools

import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = 50
TOKENS = ["<a>", "<b>", "<c>"]
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
COMMON = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
COMMON |= {"num_attention_heads": 2, **IDS}
DECODER = {"num_key_value_heads": 2, **COMMON}
BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": 32}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, **IDS}
BART |= {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
UNTIED = {"tie_word_embeddings": False}

ARCHITECTURES = {
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 16, "n_layer": 1, "n_head": 2, **IDS}),
    "llama": ("LlamaForCausalLM", {**DECODER, "tie_word_embeddings": True}),
    "llama-untied": ("LlamaForCausalLM", DECODER | UNTIED),
    "gemma3": ("Gemma3ForCausalLM", {**DECODER, "head_dim": 8}),
    "qwen-padded": ("Qwen2ForCausalLM", {**DECODER, "vocab_size": WORDS + 14}),
    "qwen-two-spare": ("Qwen2ForCausalLM", {**DECODER, "vocab_size": WORDS + 2}),
    "phi": ("PhiForCausalLM", DECODER),
    "mixtral": ("MixtralForCausalLM", {**DECODER, "num_local_experts": 2}),
    "bert": ("BertForMaskedLM", COMMON),
    "bert-untied": ("BertForMaskedLM", COMMON | UNTIED),
    "mobilebert": (
        "MobileBertForMaskedLM",
        {**COMMON, "embedding_size": 12, "intra_bottleneck_size": 8},
    ),
    "bart": ("BartForConditionalGeneration", BART),
    "bart-untied": ("BartForConditionalGeneration", BART | UNTIED),
    "t5": ("T5ForConditionalGeneration", {**T5, "decoder_start_token_id": 0}),
    "clip": ("CLIPTextModel", COMMON | {"eos_token_id": 3}),
}


@functools.cache
def _stock(name, seed):
    kind, options = ARCHITECTURES[name]
    cls = getattr(tf, kind)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = cls(cls.config_class(**{"vocab_size": WORDS, **options}))
        for path, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if path.endswith("bias") and tensor.is_floating_point():
                tensor.data.normal_(std=0.1)  # zeros would hide a bias that was lost
    return model.eval()


def tiny(name, seed=0):
    return copy.deepcopy(_stock(name, seed))


def tiny_tokenizer(words=WORDS):
    inner = Tokenizer(models.WordLevel({f"w{i}": i for i in range(words)}, unk_token="w3"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner)


def run(model, ids, **options):
    ids = torch.tensor([ids])
    if model.config.is_encoder_decoder:
        options["decoder_input_ids"] = ids
    return model(input_ids=ids, **options)


@torch.no_grad()
def outputs(model, ids):
    """Logits, or hidden states if the model has no head."""
    return run(model, ids)[0][0]


def loss_on(model, ids):
    if model.get_output_embeddings() is None:
        return (run(model, ids)[0] - 1).square().mean()
    return run(model, ids, labels=torch.tensor([ids])).loss


def train(model, ids, steps=3, lr=1e-2):
    """Returns the losses."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0.1), []
    for _ in range(steps):
        loss = loss_on(model, ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def state(model, tokenizer):
    """Everything that a refused call must leave alone."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return (
        [(name, id(t), t.requires_grad, t.tolist()) for name, t in tensors],
        repr(model),
        model.config.to_dict(),
        tokenizer.get_vocab(),
    )
