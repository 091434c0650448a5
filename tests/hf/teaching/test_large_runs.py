"""What `train_tokens` offers a large model: bounded memory, several devices, and resuming."""

import copy
import itertools

import accelerate
import pytest
import torch

from slicenn import SliceError, hf
from tests.hf.teaching.test_train_tokens import extended, rows
from tests.hf.vocabularies import ENGLISH, GERMAN

TEXTS = [f"{number} {line}" for number, line in enumerate(GERMAN * 6)]
MODELS = pytest.mark.parametrize(
    ("name", "kind"), [("llama", "gpt2"), ("bert", "cased"), ("t5", "t5")]
)
pytestmark = pytest.mark.filterwarnings("ignore:the model read .* as unknown tokens")


def trained(model, tokenizer, **options):
    twin = copy.deepcopy(model)
    hf.train_tokens(twin, tokenizer, TEXTS, **{"keep": ENGLISH, "steps": 4} | options)
    return rows(twin)


def with_checkpointing(model):
    twin = copy.deepcopy(model)
    enable = getattr(twin, "activation_checkpointing_enable", None)  # its newer name
    (enable or twin.gradient_checkpointing_enable)()
    return twin


@MODELS
def test_batch_tokens_and_gradient_checkpointing_leave_the_result_as_it_is(name, kind):
    model, tokenizer = extended(name, kind)
    others = (
        trained(model, tokenizer, batch_tokens=2),
        trained(with_checkpointing(model), tokenizer),
    )
    torch.testing.assert_close(others, [trained(model, tokenizer)] * 2, atol=2e-5, rtol=0)


def test_peak_memory_follows_batch_tokens_and_falls_with_gradient_checkpointing():
    model, tokenizer = extended(num_hidden_layers=6, intermediate_size=4096)

    def peak(model, batch_tokens):
        """The most bytes that tensors held at once, from the allocator's own events."""
        twin = copy.deepcopy(model)
        with torch.profiler.profile(profile_memory=True) as profile:
            hf.train_tokens(twin, tokenizer, TEXTS, steps=3, batch_tokens=batch_tokens)
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return max(itertools.accumulate(event.nbytes() for event in events))

    model.can_generate = lambda: False  # sampling has many events, and takes little memory
    whole = peak(model, None)
    assert peak(model, 80) < 0.45 * whole
    assert peak(with_checkpointing(model), None) < 0.55 * whole


def test_a_model_whose_layers_accelerate_dispatches_trains_as_a_plain_one(tmp_path):
    model, tokenizer = extended(num_hidden_layers=2)
    wanted, model = trained(model, tokenizer), with_checkpointing(model)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "lm_head"], "cpu")
    places |= {"model.rotary_emb": "cpu", "model.layers.1": "disk"}
    accelerate.dispatch_model(model, places, offload_dir=tmp_path)
    hf.train_tokens(model, tokenizer, TEXTS, keep=ENGLISH, steps=4)
    torch.testing.assert_close(rows(model), wanted)


@MODELS
def test_an_interrupted_run_goes_on_and_ends_with_the_same_rows(name, kind, tmp_path):
    model, tokenizer = extended(name, kind)
    passes, stop = [], None

    def count(*_):
        if torch.is_grad_enabled():
            passes.append(1)
            if len(passes) == stop:
                raise KeyboardInterrupt

    model.register_forward_hook(count)
    wanted, total = trained(model, tokenizer), len(passes)
    stop = 2 * total
    with pytest.raises(KeyboardInterrupt):
        trained(model, tokenizer, checkpoint=tmp_path / "state")
    assert torch.equal(trained(model, tokenizer, checkpoint=tmp_path / "state"), wanted)
    assert len(passes) - stop <= total / 2
    # The file is now that of a finished run, and means nothing to another.
    other = trained(model, tokenizer, checkpoint=tmp_path / "state", seed=1)
    assert torch.equal(other, trained(model, tokenizer, seed=1))


def test_a_file_that_is_no_checkpoint_is_refused_and_kept(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(SliceError, match="did not write it"):
        trained(*extended(), checkpoint=tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"
