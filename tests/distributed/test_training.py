"""DDP and FSDP2 on two ranks match one process, and what cannot work raises."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, at
from tests.distributed.models import (
    BATCH,
    OVERLAYS,
    WRAPPERS,
    base,
    fsdp,
    mesh,
    overlaid,
    sliced,
    train,
    values,
)

each_wrapper = pytest.mark.parametrize("wrapper", WRAPPERS)


def matches_one_process(wrapper, dtype, tied):
    start, trained = (
        values(sliced(dtype, tied)),
        values(train(WRAPPERS[wrapper](sliced(dtype, tied)))),
    )
    assert_close(trained, values(train(sliced(dtype, tied), alone=True)))
    moved = [address for address in start if not torch.equal(start[address], trained[address])]
    assert moved == list(snn.leaves(sliced(dtype, tied), "new", "block"))


@each_wrapper
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tied", [True, False])
def test_matches_one_process(on_two_ranks, wrapper, dtype, tied):
    on_two_ranks(matches_one_process, wrapper, dtype, tied)


def overlays_match_one_process(wrapper, kind):
    for dtype in (torch.float32, torch.bfloat16):
        model, alone = WRAPPERS[wrapper](overlaid(kind, dtype)), overlaid(kind, dtype)
        before = snn.snapshot(model)
        train(model)
        train(alone, alone=True)
        selectors = ("new", "chosen")
        assert_close(values(model, *selectors), values(alone, *selectors))
        assert set(before.moved()) == set(snn.leaves(alone, *selectors))
        with torch.no_grad():
            assert_close(model(BATCH), alone(BATCH))
            with snn.disabled(model, "chosen"), snn.disabled(alone, "chosen"):
                assert_close(model(BATCH), alone(BATCH))
            assert_close(model(BATCH), alone(BATCH))


@each_wrapper
@pytest.mark.parametrize("kind", OVERLAYS)
def test_overlays_match_one_process(on_two_ranks, wrapper, kind):
    on_two_ranks(overlays_match_one_process, wrapper, kind)


def overlays_whose_rest_trains(wrapper):
    for kind in OVERLAYS:
        model, alone = overlaid(kind), overlaid(kind)
        for net in (model, alone):
            snn.unfreeze(net, "rest")
        assert_close(train(WRAPPERS[wrapper](model))(BATCH), train(alone, alone=True)(BATCH))


@each_wrapper
def test_overlays_whose_rest_trains(on_two_ranks, wrapper):
    on_two_ranks(overlays_whose_rest_trains, wrapper)


def choosing_by_gradient():
    def loss(model, ids):
        return torch.nn.functional.cross_entropy(model(ids), ids.roll(1))

    model, stock, shares = base(), base(), BATCH % 10
    options = {"by": "gradient", "loss": loss, "batches": [shares[dist.get_rank()]]}
    snn.choose(model, "hidden", share=0.25, unit="elements", **options)
    sum(loss(stock, ids) for ids in shares).backward()
    best = stock.hidden.weight.grad.abs().flatten().topk(4).indices.sort().values
    assert torch.equal(snn.leaf(model, "chosen"), stock.hidden.weight.flatten()[best])


def test_ranks_with_batches_of_their_own_choose_alike(on_two_ranks):
    on_two_ranks(choosing_by_gradient)


def mixed_precision():
    model = sliced()
    snn.split(model, "hidden.bias", {"all": at[:]}, dtype=torch.float32)
    fully_shard(model, mesh=mesh(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    got, expected = (
        values(m)["embed.weight:new"] for m in (train(model), train(sliced(), alone=True))
    )
    assert_close(got, expected, atol=0.02, rtol=0.02)
    assert model(BATCH).dtype == torch.bfloat16


def test_fsdp_mixed_precision(on_two_ranks):
    on_two_ranks(mixed_precision)


def overlays_in_mixed_precision():
    for kind in OVERLAYS:
        model = overlaid(kind)
        fully_shard(model, mesh=mesh(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        got = values(train(model), "chosen")
        expected = values(train(overlaid(kind), alone=True), "chosen")
        assert_close(got, expected, atol=0.02, rtol=0.02)


def test_overlays_in_fsdp_mixed_precision(on_two_ranks):
    on_two_ranks(overlays_in_mixed_precision)


def exchanges_only_what_trains():
    model, sizes = DistributedDataParallel(sliced()), []

    def count(_, bucket):
        sizes.append(bucket.buffer().numel())
        return allreduce_hook(None, bucket)

    model.register_comm_hook(None, count)
    train(model, steps=1)
    assert sum(sizes) == 4 + 1 + 4  # the row, its bias entry and the block


def test_ddp_exchanges_only_what_trains(on_two_ranks):
    on_two_ranks(exchanges_only_what_trains)


def staged(model, **options):
    train(model, **options)
    model(BATCH)  # an evaluation leaves FSDP2's root holding gathered copies
    snn.freeze(model, "new")
    train(model, **options)
    snn.unfreeze(model, "new")
    return train(model, **options)


def freezing_in_mid_run(wrapper):
    if wrapper == "ddp":
        model = DistributedDataParallel(sliced(), find_unused_parameters=True)
    else:
        model = fsdp(sliced())
    assert_close(values(staged(model)), values(staged(sliced(), alone=True)))


@each_wrapper
def test_freezing_in_mid_run(on_two_ranks, wrapper):
    on_two_ranks(freezing_in_mid_run, wrapper)


def unfreezing_under_fsdp():
    results = []
    for model, alone in ((fsdp(sliced()), False), (sliced(), True)):
        snn.unfreeze(train(model, alone=alone), "rest")
        results.append(values(train(model, alone=alone)))
    assert_close(*results)


def test_unfreezing_under_fsdp(on_two_ranks):
    on_two_ranks(unfreezing_under_fsdp)


def changing_flags_under_ddp():
    model = sliced()
    wrapped = DistributedDataParallel(model)
    for change, message in [
        (lambda: snn.unfreeze(wrapped, "rest"), "ranks would drift apart"),
        (lambda: snn.freeze(wrapped, "new"), "find_unused_parameters=True"),
    ]:
        with pytest.raises(SliceError, match=message):
            change()
    wrapped(BATCH).sum().backward()
    # Through the module inside, the wrapper's next pass refuses it.
    for change, message in [
        (lambda: snn.train_only(model, "*"), "ranks would drift apart"),
        (lambda: model.embed.weight.requires_grad_(), "ranks would drift apart"),
        (lambda: snn.freeze(model, "new"), "find_unused_parameters=True"),
    ]:
        change()
        with pytest.raises(SliceError, match=message):
            wrapped(BATCH)
        snn.train_only(model, "new", "block")
    model.zero_grad()
    snn.train_only(wrapped, "new", "block")  # no change
    assert_close(values(train(wrapped)), values(train(sliced(), alone=True)))
    wrapped = None
    snn.unfreeze(model, "rest")
    train(DistributedDataParallel(model))
    rest = snn.leaf(model, "embed:rest").detach()
    both = [torch.empty_like(rest) for _ in range(2)]
    dist.all_gather(both, rest)
    assert torch.equal(*both)
    assert not torch.equal(rest, base().embed.weight)


def test_changing_flags_under_ddp_raises(on_two_ranks):
    on_two_ranks(changing_flags_under_ddp)


def surgery_after_wrapping(wrapper):
    model = sliced()
    wrapped = WRAPPERS[wrapper](model)
    with torch.no_grad():
        wrapped(BATCH)
    for target in (wrapped, model) if wrapper == "fsdp" else (wrapped,):
        for change in (
            lambda m: snn.split(m, "hidden.bias", {"a": at[0]}),
            lambda m: snn.grow(m, "embed", 1, name="more"),
            snn.merge,
        ):
            with pytest.raises(SliceError, match=r"before (wrapping|fully_shard)"):
                change(target)
    assert_close(values(wrapped), values(sliced()))


@each_wrapper
def test_surgery_after_wrapping_raises(on_two_ranks, wrapper):
    on_two_ranks(surgery_after_wrapping, wrapper)


def surgery_inside_the_wrapper():
    for change in (
        lambda m: snn.split(m, "hidden", {"a": at[:1]}),
        lambda m: snn.choose(m, "hidden", share=0.3),
        lambda m: snn.grow(m, "embed", 1, name="more"),
    ):
        wrapped = DistributedDataParallel(base(), find_unused_parameters=True)
        change(wrapped.module)
        with pytest.raises(SliceError, match=r"not yet made.* wrap again"):
            wrapped(BATCH % 4)
        DistributedDataParallel(wrapped.module)(BATCH % 4).sum().backward()


def test_surgery_inside_the_wrapper_is_refused_at_its_next_pass(on_two_ranks):
    on_two_ranks(surgery_inside_the_wrapper)


def reading_a_sharded_weight():
    model = fsdp(sliced())
    if dist.get_rank() == 0:  # a gather here would hang
        assert model.embed.weight.shape == (11, 4)
        with pytest.raises(SliceError, match="sharded"):
            model.embed.weight.norm()


def test_reading_a_sharded_weight_raises(on_two_ranks):
    on_two_ranks(reading_a_sharded_weight)


def tensor_parallelism():
    model = sliced()
    for path in ("hidden", "embed"):
        with pytest.raises(SliceError, match="tensor parallelism"):
            parallelize_module(model, mesh(), {path: ColwiseParallel()})
    with pytest.raises(RuntimeError, match="non-leaf"):  # torch refuses this one itself
        parallelize_module(model, mesh(), {"hidden": RowwiseParallel()})
    assert_close(model(BATCH), sliced()(BATCH))


def test_tensor_parallelism_raises(on_two_ranks):
    on_two_ranks(tensor_parallelism)


def broadcasting_a_state_dict():
    model, first = sliced(), sliced()
    snn.leaf(model, "embed:new").data += dist.get_rank()
    for tensor in model.state_dict().values():
        dist.broadcast(tensor, 0)
    assert_close(values(model), values(first))


def test_a_broadcast_into_the_state_dict_reaches_the_regions(on_two_ranks):
    on_two_ranks(broadcasting_a_state_dict)
