"""The `Trainer` runs of release 0.2's samples, on a tiny Llama.

The samples were made from these definitions, so what they build must not change.
"""

import peft
import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers

import slicenn.torch as snn
from slicenn import hf
from tests.released.models_2 import IDS, RATE, base_values

WORDS, TOKENS = 8, ["<a>", "<b>"]
RUNS = ["with_regions", "stock", "callback"]


def stock():
    """A base model and its tokenizer."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = tf.LlamaConfig(vocab_size=WORDS, num_attention_heads=2, **sizes)
    config.tie_word_embeddings = True
    model = tf.LlamaForCausalLM(config)
    for path, parameter in model.named_parameters():
        parameter.data = torch.tensor(base_values(path, parameter.shape)) + ("norm" in path)
    inner = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, unk_token="w3"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return model, tf.PreTrainedTokenizerFast(tokenizer_object=inner)


def trainer(run, folder):
    """A trainer of new tokens, old tokens and overlays, which saves after two of four steps.

    In the "callback" run, PEFT wraps the model and a LoRA trains too.
    """
    model, tokenizer = stock()
    hf.split_tokens(model, [6, 4])
    hf.add_tokens(model, tokenizer, TOKENS, init=torch.tensor(base_values("new", (2, 8))))
    snn.choose(model, "*.up_proj", "*.v_proj", share=1 / 4, unit="inputs", by="random", seed=0)
    snn.train_only(model, "tokens", "new", "chosen")
    callbacks = []
    if run == "callback":
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["o_proj"]))
        snn.unfreeze(model, "tokens", "new", "chosen")
        callbacks.append(hf.RegionsCallback(tokenizer))
    arguments = tf.TrainingArguments(
        str(folder),
        max_steps=4,
        save_steps=2,
        learning_rate=RATE,
        per_device_train_batch_size=len(IDS),  # all of the data, so that its order does not matter
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    return (hf.with_regions(tf.Trainer) if run == "with_regions" else tf.Trainer)(
        model,
        arguments,
        data_collator=tf.default_data_collator,
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in torch.tensor(IDS)],
        processing_class=tokenizer,
        callbacks=callbacks,
    )
