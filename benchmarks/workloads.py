"""Each workload gives a dict of method to a function that builds its step. The floor is first."""

import copy
import functools

import peft
import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import slicenn.torch as snn
from slicenn import at

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = 16
LLAMA = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


def training(model, backward, after=lambda: None, fused=None):
    """One AdamW step on whatever requires grad."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=fused)

    def step():
        backward()
        optimizer.step()
        optimizer.zero_grad()
        after()

    return step


def sliced(model, path, region):
    snn.split(model, path, {"part": region})
    snn.train_only(model, "part")
    return model


def chosen_ids(vocabulary, scattered, count):
    """The trainable rows, and `count` ids of which one in sixteen is trainable."""
    rows = (
        torch.randperm(vocabulary)[:ROWS]
        if scattered
        else torch.arange(vocabulary - ROWS, vocabulary)
    )
    ids = torch.randint(vocabulary, (count,))
    ids[::16] = rows[torch.randint(ROWS, (len(ids[::16]),))]
    return rows, ids


def token_methods(fresh, path, rows, backward):
    """Ways to train `rows` of the table at `path` in the frozen model that `fresh` makes."""
    name = f"{path}.weight"

    def with_slicenn():
        model = sliced(fresh(), path, at[rows])
        return training(model, lambda: backward(model))

    def with_peft():
        config = peft.TrainableTokensConfig(target_modules=[path], token_indices=rows.tolist())
        model = peft.get_peft_model(fresh(), config)
        return training(model, lambda: backward(model))

    def with_cat():
        model = fresh()
        table = model.get_parameter(name)
        others = torch.arange(len(table))[~torch.isin(torch.arange(len(table)), rows)]
        order = torch.cat([others, rows]).argsort().to(table.device)
        in_order = bool((order.diff() == 1).all())
        frozen, trained = table[others], nn.ParameterList([table[rows]])
        table.data = table.new_empty(0)

        def call(*args, **kwargs):
            whole = torch.cat([frozen, trained[0]])
            return torch.func.functional_call(
                model, {name: whole if in_order else whole[order]}, args, kwargs
            )

        return training(trained, lambda: backward(call))

    def with_restore():
        model = fresh()
        table = model.get_parameter(name).requires_grad_()
        kept, places = table.detach().clone(), rows.to(table.device)

        def restore():
            kept[places] = table.data[places]
            table.data.copy_(kept)

        return training(model, lambda: backward(model), restore)

    return {
        "slicenn": with_slicenn,
        "PEFT tokens": with_peft,
        "cat": with_cat,
        "restore": with_restore,
    }


def lookup(device, scattered=False, vocabulary=49_408):
    rows, ids = chosen_ids(vocabulary, scattered, 512)
    ids, grad = ids.to(device), torch.randn(512, 768, device=device)

    def floor():
        table, few = nn.Embedding(ROWS, 768, device=device), ids % ROWS
        return training(table, lambda: table(few).backward(grad))

    def fresh():
        return nn.Sequential(nn.Embedding(vocabulary, 768, device=device)).requires_grad_(False)

    return {"floor": floor} | token_methods(
        fresh, "0", rows, lambda model: model(ids).backward(grad)
    )


def copier(base, device):
    return lambda: copy.deepcopy(base).to(device).requires_grad_(False)


def language_model(base, device, scattered):
    rows, ids = chosen_ids(base.config.vocab_size, scattered, 256)
    ids, fresh = ids[None].to(device), copier(base, device)

    def floor():
        model = fresh()

        def step():
            embedded = model.get_input_embeddings()(ids).requires_grad_()
            model(inputs_embeds=embedded, labels=ids, use_cache=False).loss.backward()

        return step

    def backward(model):
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()

    return {"floor": floor} | token_methods(fresh, "model.embed_tokens", rows, backward)


def tied(device, scattered=False):
    config = LlamaConfig(vocab_size=49_168, num_hidden_layers=1, tie_word_embeddings=True, **LLAMA)
    return language_model(LlamaForCausalLM(config), device, scattered)


def smollm():
    return AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)


def model(device):
    return language_model(smollm(), device, scattered=False)


def square(device):
    return nn.Sequential(nn.Linear(2048, 2048, device=device))


def passes(device):
    """A function that runs 512 inputs forward and backward through a layer, down to the inputs."""
    x, grad = torch.randn(2, 512, 2048, device=device)
    return lambda layer: layer(x.detach().requires_grad_()).backward(grad)


def linear(device, region, peer="LoRA"):
    """1/32 of the weight trains. At rank 32, LoRA and SHiRA have as many parameters."""
    run = passes(device)

    def floor():
        return functools.partial(run, square(device).requires_grad_(False))

    def with_slicenn():
        layer = sliced(square(device), "0.weight", region())
        return training(layer, lambda: run(layer))

    def with_peer():
        config = {"LoRA": peft.LoraConfig, "SHiRA": peft.ShiraConfig}[peer](
            r=32, target_modules=["0"]
        )
        layer = peft.get_peft_model(square(device), config)
        return training(layer, lambda: run(layer))

    return {"floor": floor, "slicenn": with_slicenn, peer: with_peer}


def quartered(device, axis):
    layer = square(device)
    quarters = (slice(512 * i, 512 * (i + 1)) for i in range(4))
    snn.split(layer, "0", {f"q{i}": at[:, q] if axis else at[q] for i, q in enumerate(quarters)})
    return layer


def all_trainable(device, axis):
    run = passes(device)

    def step(layer):
        return training(layer, lambda: run(layer))

    return {"floor": lambda: step(square(device)), "slicenn": lambda: step(quartered(device, axis))}


def one_token(device, axis):
    x = torch.randn(1, 1, 2048, device=device)

    def step(layer):
        return torch.no_grad()(lambda: layer(x))

    return {"floor": lambda: step(square(device)), "slicenn": lambda: step(quartered(device, axis))}


def some():
    return torch.randperm(2048)[:64]


def elements():
    return torch.rand(2048, 2048) < 1 / 32


WORKLOADS = {
    "lookup": lookup,
    "lookup, scattered": functools.partial(lookup, scattered=True),
    "tied": tied,
    "tied, scattered": functools.partial(tied, scattered=True),
    "model": model,
    "linear, rows": functools.partial(linear, region=lambda: at[-64:]),
    "linear, columns": functools.partial(linear, region=lambda: at[:, -64:]),
    "linear, scattered rows": functools.partial(linear, region=lambda: at[some()]),
    "linear, scattered columns": functools.partial(linear, region=lambda: at[:, some()]),
    "linear, block": functools.partial(linear, region=lambda: at[512:768, 1024:1536]),
    "linear, mask": functools.partial(linear, region=elements, peer="SHiRA"),
    "all trainable, by rows": functools.partial(all_trainable, axis=0),
    "all trainable, by columns": functools.partial(all_trainable, axis=1),
    "one token, by rows": functools.partial(one_token, axis=0),
    "one token, by columns": functools.partial(one_token, axis=1),
}
