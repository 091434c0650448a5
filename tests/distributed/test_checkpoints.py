"""Files, state dicts and reports of a wrapped or sharded model."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError
from tests.distributed.models import (
    BATCH,
    OVERLAYS,
    WRAPPERS,
    base,
    fsdp,
    overlaid,
    sliced,
    train,
    values,
)

each_wrapper = pytest.mark.parametrize("wrapper", WRAPPERS)


def assert_identical(a, b, *selectors):
    assert_close(values(a, *selectors), values(b, *selectors), rtol=0, atol=0)


def regions_file(wrapper, folder):
    model, other = (WRAPPERS[wrapper](sliced(torch.bfloat16)) for _ in range(2))
    snn.save_regions(train(model), folder / "regions.safetensors")
    other(BATCH).sum().backward()
    with torch.no_grad():
        other(BATCH)
    snn.load_regions(other, folder / "regions.safetensors")
    assert_identical(other, model)
    assert torch.equal(other(BATCH), model(BATCH))
    with pytest.raises((OSError, SliceError)):
        snn.save_regions(model, folder / "regions.safetensors" / "impossible")


@each_wrapper
def test_regions_file_opens_in_one_process(on_two_ranks, wrapper, tmp_path):
    on_two_ranks(regions_file, wrapper, tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["regions.safetensors"]
    model = base(torch.bfloat16)
    snn.load_regions(model, tmp_path / "regions.safetensors")
    assert_close(values(model), values(train(sliced(torch.bfloat16), alone=True)))


def overlay_files(wrapper, kind, folder):
    model, other = (WRAPPERS[wrapper](overlaid(kind, torch.bfloat16)) for _ in range(2))
    snn.save_regions(train(model), folder / "regions.safetensors")
    with torch.no_grad():
        other(BATCH)
        snn.load_regions(other, folder / "regions.safetensors")
        assert torch.equal(other(BATCH), model(BATCH))
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    alone = train(overlaid(kind, torch.bfloat16), alone=True)
    assert_close(whole, dict(alone.state_dict()))


@each_wrapper
@pytest.mark.parametrize("kind", OVERLAYS)
def test_a_file_of_overlays_holds_no_rest_and_opens_in_one_process(
    on_two_ranks, wrapper, kind, tmp_path
):
    on_two_ranks(overlay_files, wrapper, kind, tmp_path)
    model, file = base(torch.bfloat16), tmp_path / "regions.safetensors"
    assert not [key for key in load_file(file) if key.endswith(":rest")]
    snn.load_regions(model, file)
    assert_close(model.state_dict(), train(overlaid(kind, torch.bfloat16), alone=True).state_dict())


def resume(wrapper, format, kind, folder):
    def start():
        model = sliced(torch.bfloat16) if kind is None else overlaid(kind, torch.bfloat16)
        snn.set_state_dict_format(model, format)
        model = WRAPPERS[wrapper](model)
        return model, torch.optim.AdamW(snn.param_groups(model, {"new": {"lr": 0.1}}, frozen=False))

    def checkpoint(model, optimizer):
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))

    unbroken, optimizer = start()
    dcp.save(checkpoint(train(unbroken, optimizer=optimizer), optimizer), checkpoint_id=folder)
    train(unbroken, optimizer=optimizer)

    resumed, optimizer = start()
    state = checkpoint(resumed, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        resumed, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    assert_identical(train(resumed, optimizer=optimizer), unbroken, *["new", "chosen"] * bool(kind))
    assert torch.equal(resumed(BATCH), unbroken(BATCH))


@pytest.mark.parametrize(
    ("wrapper", "format"), [("ddp", "regions"), ("fsdp", "regions"), ("fsdp", "dense")]
)
@pytest.mark.parametrize("kind", [None, *OVERLAYS])
def test_distributed_checkpoint_resumes_exactly(on_two_ranks, wrapper, format, kind, tmp_path):
    on_two_ranks(resume, wrapper, format, kind, tmp_path)


def full_state_dict():
    trained = train(sliced(torch.bfloat16), alone=True)
    model = fsdp(sliced(torch.bfloat16))
    set_model_state_dict(
        model, trained.state_dict(), options=StateDictOptions(full_state_dict=True)
    )
    assert_identical(model, trained)
    saved = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert_close(saved, dict(trained.state_dict()), rtol=0, atol=0)


def test_full_state_dict_moves_between_sharded_and_plain(on_two_ranks):
    on_two_ranks(full_state_dict)


def broadcast():
    trained, model = train(sliced(), alone=True), sliced()
    for net in (trained, model):
        snn.set_state_dict_format(net, "regions")
    state = trained.state_dict() if dist.get_rank() == 0 else {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(fsdp(model), state, options=options)
    assert_identical(model, trained)


def test_broadcast_from_rank_0(on_two_ranks):
    on_two_ranks(broadcast)


def dense_keys_that_would_be_dropped():
    state = sliced().state_dict() if dist.get_rank() == 0 else {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, strict=False)
    with pytest.raises(SliceError, match="set_state_dict_format"):
        set_model_state_dict(fsdp(sliced()), state, options=options)

    model = WRAPPERS["ddp"](sliced())
    options = StateDictOptions(full_state_dict=True, strict=False)
    with pytest.raises(SliceError, match="set_state_dict_format"):
        set_model_state_dict(model, sliced().state_dict(), options=options)
    with pytest.raises(RuntimeError, match="Missing key"):
        set_model_state_dict(model, sliced().state_dict())


def test_dense_keys_that_would_be_dropped_raise_on_every_rank(on_two_ranks):
    on_two_ranks(dense_keys_that_would_be_dropped)


def reports(wrapper):
    model, alone = WRAPPERS[wrapper](sliced()), sliced()
    assert str(snn.summary(model)) == str(snn.summary(alone))
    before, reference = snn.snapshot(model), snn.snapshot(alone)
    train(model)
    train(alone, alone=True)
    assert before.moved() == pytest.approx(reference.moved(), rel=1e-4)
    assert len(before.moved()) == 3


@each_wrapper
def test_summary_and_snapshot(on_two_ranks, wrapper):
    on_two_ranks(reports, wrapper)


def under_fsdp1(kind, file):
    def start():
        return sliced() if kind is None else overlaid(kind)

    with pytest.warns(UserWarning, match="FSDP1 keeps only a flat piece.*Use FSDP2"):
        model = FullyShardedDataParallel(
            start(), device_id=torch.device("cpu"), use_orig_params=True
        )
    train(model)
    with pytest.raises(SliceError, match="FSDP1"):
        snn.save_regions(model, file)
    assert not file.exists()
    dist.barrier()
    with FullyShardedDataParallel.summon_full_params(model):
        snn.save_regions(model, file)
    fresh = base()
    snn.load_regions(fresh, file)
    assert_close(fresh(BATCH), train(start(), alone=True)(BATCH))


@pytest.mark.parametrize("kind", [None, "inputs"])
def test_fsdp1_is_told_before_training_and_saves_no_piece(on_two_ranks, kind, tmp_path):
    on_two_ranks(under_fsdp1, kind, tmp_path / "regions.safetensors")


def trained_then_frozen(wrapper, file):
    model = sliced()
    snn.unfreeze(model, "*")
    model = train(WRAPPERS[wrapper](model))
    with torch.no_grad():
        expected = model(BATCH)
    snn.save_regions(model.requires_grad_(False), file)
    fresh = base()
    snn.load_regions(fresh, file)
    assert_close(fresh(BATCH), expected)


@each_wrapper
def test_what_trained_and_was_frozen_is_saved(on_two_ranks, wrapper, tmp_path):
    on_two_ranks(trained_then_frozen, wrapper, tmp_path / "file")


def ranks_that_began_apart(file):
    """As where only the first rank reads the checkpoint, and the others get it once sharded."""
    model = base()
    if dist.get_rank():
        for parameter in model.parameters():
            parameter.data.zero_()
    snn.freeze(model, "*")
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    next(model.parameters()).data += 1
    snn.save_regions(fsdp(model), file)
    assert len(load_file(file)) == 1


def test_the_first_rank_decides_what_has_changed(on_two_ranks, tmp_path):
    on_two_ranks(ranks_that_began_apart, tmp_path / "file")
