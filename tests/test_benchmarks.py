"""The benchmark's methods do the same work, and its measures measure. Nothing here is timed."""

import pytest
import torch
from torch.testing import assert_close
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import measure, shares, speed, stack, workloads

CPU = torch.device("cpu")


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")  # PEFT ties it anyway
def test_every_way_to_train_tokens_follows_the_same_losses():
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    }
    base = LlamaForCausalLM(LlamaConfig(vocab_size=40, tie_word_embeddings=True, **sizes))
    rows, ids = workloads.chosen_ids(40, True, 64)
    losses = []

    def backward(model):
        losses.append(model(input_ids=ids[None], labels=ids[None]).loss)
        losses[-1].backward()

    for build in workloads.token_methods(
        workloads.copier(base, CPU), "model.embed_tokens", rows, backward
    ).values():
        step = build()
        for _ in range(3):
            step()
    curves = torch.tensor([loss.item() for loss in losses]).view(4, 3)
    assert (curves[:, 0] - curves[:, 2] > 1e-4).all()
    assert_close(curves, curves[:1].expand(4, 3), rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")  # SHiRA's
def test_every_way_to_train_a_share_trains_as_many_numbers_in_one_function():
    config = LlamaConfig(vocab_size=8, num_hidden_layers=1, **workloads.LLAMA)
    fresh, ids = shares.loader(LlamaForCausalLM(config), CPU, "fp32"), torch.arange(8)[None]
    expected = fresh()(ids).logits
    for prepare in shares.adapted(fresh, "inputs", shares.PEERS).values():
        model = prepare()
        count = sum(p.numel() for p in model.parameters() if p.requires_grad)
        assert count == pytest.approx(81_408, rel=0.02)
        assert_close(model(input_ids=ids).logits, expected)


def test_peak_memory_counts_what_is_held_and_what_is_passing():
    def build():
        held = torch.ones(1000)
        torch.ones(100_000)  # gone before the step
        return lambda: torch.cat([held] * 3)

    assert measure.peak_bytes(build, CPU) == 4 * (1000 + 3000)


def test_tables_and_chart(capsys, tmp_path):
    results = {"linear, rows": speed.run("linear, rows", CPU, rounds=1)}
    speed.print_tables(results)
    speed.save_chart(results, tmp_path / "chart.png")
    assert capsys.readouterr().out.count("LoRA") == 2
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_trainers_read_the_tokens_that_the_workload_chose():
    ids = [151_990, 7, 1000]
    assert stack.tokenizer_of(ids)("151990 7 1000 ")["input_ids"] == ids
