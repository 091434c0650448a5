"""Add tokens to, and trim, a small random model of every language-model class in transformers.

A class counts only if its stock model builds, runs, and survives `save_pretrained`.

Adding is right if the old logits stay, the new rows train and are read, and both a token file and
`save_pretrained` give the same model again. The file is also loaded into the class without its
head, and `unload` must give back the stock weights and config.

Trimming is right if the logits of the tokens that stay are the same, live and reopened, with
padding too; each id in the configs names the same token; and the loss and `generate` still work.
A refusal must leave the model and the tokenizer as they were.
"""

import argparse
import copy
import inspect
import tempfile
import warnings
from collections import ChainMap, Counter

import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close
from tqdm import tqdm
from transformers.models.auto import modeling_auto

import slicenn.torch as snn
from slicenn import SliceError, hf

WORDS, LARGEST = 203, 30_000_000  # tokens, and parameters
OLD, MIXED = [5, 9, 17, 4, 11, 6, 7, 8], [5, WORDS, 9, WORDS + 2, WORDS + 1, 6, 7, 8]
TEXT = "w25 w199 w47 w24 w171 w36 w77 w88"
FAMILIES = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM")
SMALL = {
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim d_embed "
    "word_embed_proj_dim input_embedding_size output_embedding_size attention_hidden_size "
    "lru_width d_latents mamba_d_ssm cross_attention_hidden_size audio_hidden_size "
    "hidden_size_global adapter_in_dim adapter_out_dim adapter_input_size downsample_hidden_size",
    48: "intermediate_size ffn_dim d_ff n_inner d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim "
    "ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size dim_ff dff "
    "shared_intermediate_size expert_ffn_hidden_size intermediate_size_mlp dense_intermediate_size",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads "
    "encoder_attention_heads decoder_attention_heads num_encoder_attention_heads "
    "num_decoder_attention_heads num_experts_per_tok moe_topk moe_k num_hidden_layers n_layer "
    "n_layers num_layers encoder_layers decoder_layers num_decoder_layers num_encoder_layers depth",
    16: "head_dim d_kv d_head dim_head kv_channels v_head_dim kv_lora_rank q_lora_rank",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    1: "n_group topk_group num_filters",
    0: "num_kv_shared_layers",
}
# What some classes need besides, by the start of their name.
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
EXTRAS = {
    "Bailing": {"num_experts_per_tok": 2, "num_local_experts": 4, "n_group": 1, "topk_group": 1},
    "Bamba": MAMBA | {"attn_layer_indices": [1]},
    "GraniteMoeHybrid": MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "CohereCompass": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [3, 3, 2]}}},
    "Dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "KimiLinear": {"num_experts_per_tok": 2, "num_local_experts": 4},
    "Kolibri1_1": dict.fromkeys(["index_layers", "kv_source_layers"]) | {"index_num_heads": 1},
    "LongcatFlash": {"head_dim": 8, "qk_head_dim": 16},
    "MiMoV2Flash": {"num_attention_heads": 4, "head_dim": 24},
    "Qwen4Exp": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2, "ple_layer_ids": [1]}
    | {"ngram_vocab_size_base": 50, "split_ngram_parts": 1, "eos_token_id": 2},
    "Zamba": {"layers_block_type": ["hybrid", "hybrid"], "attention_hidden_size": 64},
    "xLSTM": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
    "FalconH1": MAMBA | {"mamba_d_ssm": 64},
    "Mamba2": {"num_heads": 4, "n_groups": 1, "chunk_size": 8},
    "DeepseekV2": EXPERTS,
    "Dots1": EXPERTS,
    "Esm": {"vocab_size": WORDS},
    "HunYuan": {"head_dim": 16},
    "MinistralFor": {"head_dim": 16},
    "NemotronFor": {"num_key_value_heads": 2},
    "Lfm2Moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "Luke": {"entity_vocab_size": 10},
    "Perceiver": {"num_latents": 4, "num_self_attends_per_block": 1, "max_position_embeddings": 8},
    "Musicgen": {"num_codebooks": 1},
    "ReformerModelWith": {"is_decoder": True},
    "Reformer": {"axial_pos_shape": (2, 4), "axial_pos_embds_dim": (16, 16)},
    "Blt": {"encoder_hash_byte_group_vocab": 50, "use_cache": False},
    "Xmod": {"default_language": "en_XX"},
    "Inkling": {"unpadded_vocab_size": WORDS, "vocab_size": WORDS + 2},
}
# Their ids are the codes of an audio codec, which no tokenizer spells. They must be refused.
NOT_TEXT = ("MusicgenForCausalLM", "MusicgenMelodyForCausalLM")
WITH_THE_TOKENIZER = {"unpadded_vocab_size"}  # it counts the tokenizer's tokens, which stay
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}


def shrunk(config, keep):
    """The arguments of a small config of that kind. Fields in `keep` have their defaults."""
    fields, small = vars(config), {}
    size = fields.get("vocab_size")
    depths = {fields.get(name) for name in ("num_hidden_layers", "num_layers")}
    for name, value in fields.items():
        if isinstance(value, tf.PretrainedConfig):
            small[name] = type(value)(**shrunk(value, keep))
        elif type(value) is int and "vocab_size" in name and size in (value, None):
            small[name] = WORDS
        elif type(value) is int and name.endswith(("_id", "_index")) and value >= WORDS:
            small[name] = 100 + len(name)
        elif name in keep:
            continue
        elif type(value) is int and name in SIZES:
            small[name] = min(value, SIZES[name]) if value > 0 else value
        elif isinstance(value, list) and len(value) in depths and "num_layers" not in keep:
            kinds = [v for number, v in enumerate(value) if v not in value[:number]]
            small[name] = [kinds[0], kinds[-1]]
        elif value is None and name in ("pad_token_id", "decoder_start_token_id"):
            small[name] = 0
    return small


def built(cls):
    """A small model that works, by the first of a few recipes that gives one."""
    depth = {name for name in SIZES if "layer" in name and SIZES[name] == 2}
    widths = {name for name in SIZES if SIZES[name] != 4 and name not in depth}
    extras = [extra for start, extra in EXTRAS.items() if cls.__name__.startswith(start)]
    failure = None
    for keep in (set(), {"head_dim"}, depth, widths - {n for n in SIZES if SIZES[n] == 48}):
        try:
            config = cls.config_class(**ChainMap(*extras, shrunk(cls.config_class(), keep)))
            with torch.device("meta"):
                if cls(copy.deepcopy(config)).num_parameters() > LARGEST:
                    raise ValueError("it stays large")
            torch.manual_seed(0)
            model = cls(config).eval()
            with torch.no_grad():
                assert_close(outputs(reopened(model), OLD), outputs(model, OLD))
            return model
        except Exception as error:
            failure = failure or error
    raise failure


def tokenizer():
    inner = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, unk_token="w3"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner)


def run(model, ids, **options):
    torch.manual_seed(0)  # some models hash at random
    ids = torch.tensor([ids])
    if model.config.is_encoder_decoder:
        options["decoder_input_ids"] = ids
    return model(input_ids=ids, **options)


def outputs(model, ids):
    result = run(model, ids)
    return result.logits if "logits" in result else result[0]


def reopened(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder, dtype=torch.float32).eval()


def takes_labels(model, ids):
    try:
        return run(model, ids, labels=torch.tensor([ids])).loss is not None
    except Exception:
        return False


def check_adding(stock):
    model, words = copy.deepcopy(stock), tokenizer()
    ids = hf.add_tokens(model, words, ["<a>", "<b>", "<c>"])
    assert ids == [WORDS, WORDS + 1, WORDS + 2]
    snn.train_only(model, "new")
    learner = copy.deepcopy(model).train()  # a pass in this mode may change buffers
    takes = {"use_cache", "kwargs"} & {*inspect.signature(learner.forward).parameters}
    before = run(learner, MIXED, **({"use_cache": False} if takes else {})).logits
    assert before.shape[-1] >= WORDS + 3, "the new tokens have no logits"
    before.log_softmax(-1)[..., ids].mean().backward()
    assert any(p.grad is not None for p in snn.leaves(learner, "new").values()), "no gradient"
    with torch.no_grad():
        for leaf in snn.leaves(model, "new").values():
            leaf.add_(torch.randn_like(leaf) / 10)
        expected = outputs(model, MIXED)
        swapped = outputs(model, [WORDS + 1 if i == WORDS else i for i in MIXED])
        assert not torch.equal(swapped, expected), "the new rows are not read"
        old = outputs(stock, OLD)[..., :WORDS]
        new = outputs(model, OLD)[..., :WORDS]
        assert_close(new.log_softmax(-1), old.log_softmax(-1), rtol=1e-4, atol=1e-4)
        assert takes_labels(model, MIXED) or not takes_labels(stock, OLD), "its loss fails"
        assert_close(outputs(reopened(model), MIXED), expected, rtol=1e-4, atol=1e-4)
        with tempfile.TemporaryDirectory() as folder:
            hf.save_tokens(model, words, file := f"{folder}/tokens.safetensors", "new")
            hf.load_tokens(other := copy.deepcopy(stock), tokenizer(), file)
            assert_close(outputs(other, MIXED), expected, rtol=1e-4, atol=1e-4)
            body = copy.deepcopy(stock).base_model
            if type(body) is not type(stock) and isinstance(body, tf.PreTrainedModel):
                hf.load_tokens(body, tokenizer(), file)
                assert_close(body.state_dict(), model.base_model.state_dict(), rtol=0, atol=0)
        snn.unload(model)
        assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
        assert_close(outputs(model, OLD)[..., :WORDS], old)
        now, was = model.config.to_dict(), stock.config.to_dict()
        left = {key for key in was if now[key] != was[key]}
        assert left <= WITH_THE_TOKENIZER, f"unload leaves {left} changed"


def pieces():
    """A WordPiece tokenizer with the words of `tokenizer`, but for a few ids that spell any."""
    letters = ["w", *(f"##{digit}" for digit in range(10))]
    tokens = [f"w{i}" for i in range(WORDS)]
    tokens[150:161] = letters
    inner = Tokenizer(models.WordPiece({t: i for i, t in enumerate(tokens)}, unk_token="w3"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner)


def named_ids(model):
    """Each `*_token_id` of the model's config, text config and generation config."""
    configs = [model.config, model.config.get_text_config(), vars(model).get("generation_config")]
    return {
        (number, name): value
        for number, config in enumerate(filter(None, configs))
        for name, value in vars(config).items()
        if name.endswith(("_token_id", "_token_index")) and type(value) is int and value >= 0
    }


def generates(model, ids):
    try:
        model.generate(input_ids=torch.tensor([ids]), max_new_tokens=2, do_sample=False)
    except Exception:
        return False
    return True


@torch.no_grad()
def check_trimming(stock):
    model, words = copy.deepcopy(stock), pieces()
    try:
        kept = hf.trim_vocabulary(model, words, [TEXT], min_count=1)  # all its words are Latin
    except SliceError:
        assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
        assert model.config.to_dict() == stock.config.to_dict() and len(words) == WORDS
        raise
    assert len(kept) < WORDS and model.num_parameters() < stock.num_parameters(), "nothing is cut"
    old, new = pieces().encode(TEXT), words.encode(TEXT)
    assert [kept[i] for i in new] == old
    before, after = named_ids(stock), named_ids(model)
    moved = [key for key, i in before.items() if i < WORDS and kept[after[key]] != i]
    assert not moved, f"{moved} name other tokens"
    pad = getattr(stock.config.get_text_config(), "pad_token_id", None)
    padded = [([old[0], pad, *old[2:]], [new[0], kept.index(pad), *new[2:]])] if pad in kept else []
    for trimmed in (model, reopened(model)):
        for old_ids, new_ids in [(old, new), *padded]:
            expected = outputs(stock, old_ids)[..., kept].log_softmax(-1)
            found = outputs(trimmed, new_ids)[..., : len(kept)].log_softmax(-1)
            assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert takes_labels(model, new) or not takes_labels(stock, old), "its loss fails"
    assert generates(model, new) or not generates(stock, old), "generate fails"


CHECKS = {"adding": check_adding, "trimming": check_trimming}


def verdict(check, stock):
    """One of "right", "warned", "refused" and "wrong", with the reason."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            check(stock)
            found = "right", ""
        except Exception as error:
            found = "refused" if isinstance(error, SliceError) else "wrong", repr(error)
    told = [str(warning.message) for warning in caught if warning.filename == __file__]
    return ("warned", told[0]) if told and found[0] == "right" else found


def verdicts(name, jobs):
    """The verdict for each job. It is "not built" if the stock class fails."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            stock = built(getattr(tf, name))
        except Exception as error:
            return dict.fromkeys(jobs, ("not built", repr(error)))
    return {job: verdict(CHECKS[job], stock) for job in jobs}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classes", nargs="*", help="the default is all")
    parser.add_argument("--only", choices=CHECKS)
    args = parser.parse_args(arguments)
    names = args.classes or sorted(
        {
            name
            for family in FAMILIES
            for name in getattr(modeling_auto, f"MODEL_FOR_{family}_MAPPING_NAMES").values()
        }
    )
    tf.logging.set_verbosity(tf.logging.CRITICAL)
    tf.logging.disable_progress_bar()
    counts, failed = {job: Counter() for job in CHECKS if args.only in (job, None)}, False
    for name in tqdm(names, "Classes"):
        for job, (found, reason) in verdicts(name, counts).items():
            counts[job][found] += 1
            may_refuse = job == "trimming" or name in NOT_TEXT
            failed |= found == "wrong" or (found == "refused" and not may_refuse)
            if found != "right":
                tqdm.write(f"{job}, {found}: {name}: {reason[:200]}")
    for job, own in counts.items():
        print(f"{job}:", ", ".join(f"{count} {found}" for found, count in own.most_common()))
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
