"""What a file holds, what it accepts as its base, and what `unload` takes back."""

import copy
import pickle

import numpy as np
import pytest
from safetensors import safe_open

from slicenn import SliceError, at
from tests.contract.backends import MLX, TORCH, assert_close, assert_equal, fit, normal


@pytest.fixture
def file(tmp_path):
    return tmp_path / "regions.safetensors"


def keys(file):
    with safe_open(file, "numpy") as opened:
        return {key for key in opened.keys() if "/" not in key}  # noqa: SIM118


def output(b, model, width=4):
    return b.numpy(model.eval()(b.array(normal(5, width, seed=7))))


def step(b, model, rate=0.1):
    b.step(model.train(), b.optimizer(model, "SGD", rate), fit(b))


def freeze_by_hand(b, model):
    model.requires_grad_(False) if b is TORCH else model.freeze()


def test_what_trained_is_saved_whatever_its_flag_is_now(b, other, split, file):
    model, base = b.mlp(), other.mlp()
    split(model, "a", {"rows": at[:2]})
    step(b, model)
    freeze_by_hand(b, model)
    b.snn.save_regions(model, file)
    other.snn.load_regions(base, file)
    assert_close(output(other, base), output(b, model))


def test_what_merely_could_train_is_left_out(b, split, file):
    model = split(b.mlp(), "a.weight", {"rows": at[:2]})
    b.snn.save_regions(model, file)
    assert keys(file) == {"a.weight:rows"}


@pytest.mark.parametrize("address", ["a.weight:rest", "b.weight", "c.bias"])
@pytest.mark.parametrize("edit", ["one bit", "negated", "swapped"])
def test_the_least_change_is_saved(b, split, file, address, edit):
    model = split(b.mlp(), "a.weight", {"rows": at[:2]})
    b.snn.train_only(model, "rows")
    values = b.numpy(b.snn.leaf(model, address))
    flat = values.reshape(-1)
    if edit == "one bit":
        flat[-1] = np.nextafter(flat[-1], np.float32(9))
    elif edit == "negated":
        flat[-2:] *= -1
    else:
        flat[-2:] = flat[-2:][::-1].copy()
    b.set(model, address, values)
    b.snn.save_regions(model, file)
    assert keys(file) == {"a.weight:rows", address}


@pytest.mark.parametrize(
    "dtypes",
    [
        ["float32", "bfloat16"],
        ["float32", "float16"],
        ["float32", "bfloat16", "float32"],
        ["bfloat16", "float32"],
        ["bfloat16", "float16"],
        ["float16", "bfloat16", "float32"],
    ],
    ids="-".join,
)
def test_a_cast_is_no_change(b, split, file, dtypes):
    first, *later = (b.dtype(name) for name in dtypes)
    model = split(b.cast(b.mlp(), first), "a.weight", {"rows": [4, 1]})
    for dtype in later:
        model = copy.deepcopy(b.cast(model, dtype))
    b.snn.save_regions(model, file)
    assert keys(file) == {"a.weight:rows"}
    b.snn.unload(model)


def test_a_change_below_half_precision_is_saved_from_a_widened_model(b, file):
    model = b.cast(b.mlp(), b.bfloat16)
    b.snn.grow(model, "c", 1)
    b.cast(model, b.float32)
    b.set(model, "b.bias", b.read(model, "b.bias") * np.float32(1 + 1e-6))
    b.snn.save_regions(model, file)
    assert keys(file) == {"c.weight:new", "c.bias:new", "b.bias"}


def test_a_layer_that_is_added_later_is_saved(b, file):
    model, base = b.mlp(), b.mlp()
    b.snn.choose(model, "a", share=0.5)
    model.c = b.seeded(b.nn.Linear(6, 3), seed=5)
    b.snn.train_only(model, "chosen")
    b.snn.save_regions(model, file)
    b.snn.load_regions(base, file)
    b.snn.train_only(base, "chosen")  # a `rest` that trains adds its products in another order
    assert_equal(output(b, base), output(b, model))


def test_loading_and_saving_again_gives_the_same_tensors(b, other, split, file, tmp_path):
    model, base = split(b.mlp(), "a", {"rows": at[:2]}), other.mlp()
    b.snn.train_only(model, "rows", "a:rest", "c.bias")
    b.step(model, b.optimizer(model, "SGD", 0.1, weight_decay=0.1), fit(b))
    b.snn.save_regions(model, file)
    other.snn.load_regions(base, file)
    other.snn.save_regions(base, tmp_path / "again")
    with safe_open(file, "numpy") as one, safe_open(tmp_path / "again", "numpy") as two:
        tensors = [{key: f.get_tensor(key) for key in f.keys()} for f in (one, two)]  # noqa: SIM118
    assert_equal(*tensors)


def test_a_merged_model_keeps_its_base_and_pickles_without_slicenn(b, file):
    layer, base = (b.seeded(b.nn.Linear(4, 6)) for _ in range(2))
    b.snn.split(layer, "weight", {"rows": at[:2]})
    b.snn.train_only(layer, "rows")
    step(b, layer)
    with b.snn.disabled(layer):
        pass
    b.snn.merge(layer)
    pickled = pickle.dumps(layer)
    assert b"slicenn." not in pickled
    b.snn.save_regions(pickle.loads(pickled), file)
    assert keys(file) == {"weight"}
    b.snn.load_regions(base, file)
    assert_equal(b.values(base), b.values(layer))


@pytest.mark.parametrize("afterwards", ["nothing", "choose", "grow"])
def test_growth_that_was_merged_loads_onto_the_base(b, other, file, afterwards):
    model, base = b.mlp(), other.mlp()
    b.snn.grow(model, "b", 2)
    b.snn.grow(model, "c", 2, axis=1)
    b.snn.train_only(model, "new")
    step(b, model)
    b.snn.merge(model)
    if afterwards == "choose":
        b.snn.choose(model, "b", "c", share=0.5)
    elif afterwards == "grow":
        b.snn.grow(model, "c", 1)
    b.snn.save_regions(model, file)
    for _ in range(2):
        other.snn.load_regions(base, file)
        assert_close(output(other, base), output(b, model))
    other.snn.unload(base)
    assert_equal(other.values(base), other.values(other.mlp()))
    assert repr(base) == repr(other.mlp())


def deep(b, seed=0, layers=6):
    """Layers in a list, under the same paths in both back ends, and a head."""
    blocks = [b.nn.Linear(64, 64) for _ in range(layers)]
    blocks = b.nn.ModuleList(blocks) if b is TORCH else blocks
    return b.seeded(b.model(None, blocks=blocks, head=b.nn.Linear(64, 8)), seed)


def quantize(b, model):
    for number, layer in enumerate(list(model.blocks)):
        model.blocks[number] = b.quantized(layer)[0]
    return model


@pytest.mark.parametrize("sides", ["neither", "saving", "loading", "both"])
@pytest.mark.parametrize("path", ["blocks.0", "head"])
def test_the_base_is_known_whether_or_not_it_is_quantized(b, other, file, sides, path):
    def prepared(b, model, side):
        return quantize(b, model) if sides in (side, "both") else model

    model = prepared(b, deep(b), "saving")
    b.snn.choose(model, path, share=0.1)
    b.snn.save_regions(model, file)
    other.snn.load_regions(
        prepared(other, other.cast(deep(other), other.bfloat16), "loading"), file
    )

    stranger = deep(other)
    for number in range(1, 6):
        other.set(stranger, f"blocks.{number}.weight", normal(64, 64, seed=number) / 2)
    for wrong in (stranger, deep(other, seed=1)):
        with pytest.raises(SliceError, match="differ from those of the base"):
            other.snn.load_regions(prepared(other, wrong, "loading"), file)


@pytest.mark.parametrize("address", ["blocks.3.weight", "blocks.5.bias"])
def test_one_layer_that_the_file_does_not_name_gives_another_base_away(b, other, file, address):
    model, stranger = deep(b), deep(other)
    b.snn.grow(model, "head", 1)
    b.snn.save_regions(model, file)
    other.set(stranger, address, other.numpy(other.snn.leaf(stranger, address)) * 1.1)
    before = other.everything(stranger)
    with pytest.raises(SliceError, match=r"blocks\.\*.*check_base=False"):
        other.snn.load_regions(stranger, file)
    assert other.everything(stranger) == before
    other.snn.load_regions(stranger, file, check_base=False)


def test_a_base_of_another_depth_is_refused(b, file):
    model, shallow = deep(b), deep(b)
    b.snn.grow(model, "head", 1)
    b.snn.save_regions(model, file)
    shallow.blocks = shallow.blocks[:4]
    with pytest.raises(SliceError, match="has 4 of these"):
        b.snn.load_regions(shallow, file)


def test_the_base_takes_no_more_room_in_a_deeper_model(b, file):
    sizes = []
    for layers in (2, 40):
        model = deep(b, layers=layers)
        b.snn.grow(model, "head", 1)
        b.snn.save_regions(model, file)
        sizes.append(file.stat().st_size)
    assert sizes[1] < sizes[0] + 50 < 2000


def test_a_weight_that_the_file_holds_may_be_random_in_the_base(b, other, file):
    model, base = b.mlp(), other.mlp()
    b.snn.train_only(model, "c")
    step(b, model)
    b.snn.save_regions(model, file)
    other.set(base, "c.weight", normal(3, 6))
    other.snn.load_regions(base, file)
    assert_close(output(other, base), output(b, model))


def normed(b):
    norm = b.nn.BatchNorm1d(6) if b is TORCH else b.nn.BatchNorm(6)
    return b.seeded(b.chain(a=b.nn.Linear(4, 6), norm=norm, c=b.nn.Linear(6, 3)))


@pytest.mark.parametrize("selectors", [(), ("chosen",)])
def test_running_statistics_go_back_to_the_base(b, other, file, selectors):
    model, server = normed(b), normed(other)
    b.snn.choose(model, share=0.5)
    b.snn.train_only(model, "chosen")
    step(b, model)
    b.snn.save_regions(model, file)
    other.snn.load_regions(server, file)
    for end, each in ((b, model), (other, server)):
        trained, stock = output(end, each), output(end, normed(end))
        with end.snn.disabled(each, *selectors):
            assert_close(output(end, each), stock)
            each.train()(end.array(normal(5, 4)))
        assert_equal(output(end, each), trained)
        end.snn.unload(each, *selectors)
        assert_equal(output(end, each), stock)


@pytest.mark.parametrize("selectors", [(), ("chosen",), ("chosen", "c")])
def test_tasks_with_whole_heads_switch(b, other, tmp_path, selectors):
    expected, server = {}, other.mlp()
    for seed in (0, 1):
        model = b.mlp()
        b.snn.choose(model, "a", "b", share=0.5, seed=seed)
        b.snn.train_only(model, "chosen", "c")
        step(b, model, 0.1 + seed)
        b.snn.save_regions(model, tmp_path / str(seed))
        expected[tmp_path / str(seed)] = output(b, model)
    stock = output(other, server)
    for file, trained in [*expected.items()] * 2:
        other.snn.load_regions(server, file)
        with other.snn.disabled(server, *selectors):
            assert_close(output(other, server), stock)
        assert_close(output(other, server), trained)
        other.snn.unload(server, *selectors)
        assert_equal(output(other, server), stock)


def test_unloading_one_region_leaves_what_another_file_brought(b, file):
    model, server = b.mlp(), b.mlp()
    b.snn.train_only(model, "c")
    step(b, model)
    b.snn.save_regions(model, file)
    b.snn.load_regions(server, file)
    b.snn.choose(server, "a", share=0.5)
    b.snn.unload(server, "chosen")
    assert_equal(output(b, server), output(b, model))
    b.snn.unload(server)
    assert_equal(output(b, server), output(b, b.mlp()))


def test_a_loaded_rest_is_unloaded(b, split, file):
    model, server = split(b.mlp(), "b", {"rows": at[:2]}), b.mlp()
    step(b, model)
    b.snn.save_regions(model, file)
    b.snn.load_regions(server, file)
    with pytest.raises(SliceError, match="cannot be disabled"), b.snn.disabled(server):
        pass
    b.snn.unload(server)
    assert_equal(b.values(server), b.values(b.mlp()))


def test_unload_trusts_no_earlier_check(b, split):
    model = split(b.mlp(), "a", {"rows": at[:2]})
    b.snn.train_only(model, "rows")
    with b.snn.disabled(model):
        pass
    leaf = b.snn.leaf(model, "b.weight")
    (leaf.data if b is TORCH else leaf)[0, 0] = 5
    with pytest.raises(SliceError, match=r"b\.weight.*outside any region"):
        b.snn.unload(model)


def test_disabled_notices_training_since_its_last_check(b):
    model = b.mlp()
    b.snn.choose(model, "a", share=0.5)
    b.snn.train_only(model, "chosen")
    with b.snn.disabled(model):
        pass
    b.snn.unfreeze(model, "c")
    options = {"fused": True} if b is TORCH else {}  # which leaves a tensor's version as it is
    b.step(model, b.optimizer(model, "AdamW", 0.1, **options), fit(b))
    b.snn.freeze(model, "c")
    with pytest.raises(SliceError, match="outside any region"), b.snn.disabled(model):
        pass


def made_by(b, way, file):
    """A bfloat16 layer with a region named `part`."""
    layer = b.seeded(b.nn.Linear(4, 6))
    if way in ("grow", "overlay"):
        b.cast(layer, b.bfloat16)
    if way == "grow":
        b.snn.grow(layer, "", 2, name="part")
    elif way.startswith("choose"):
        b.snn.choose(layer, "", share=0.5, name="part")
    else:
        b.snn.split(layer, "", {"part": at[:2]}, overlay=way == "overlay")
    if way.endswith("load"):
        b.snn.save_regions(layer, file)
        layer = b.seeded(b.nn.Linear(4, 6))
        if way == "split again, load":
            b.snn.split(layer, "", {"part": at[:2]})
        b.snn.load_regions(layer if way.startswith("choose") else b.cast(layer, b.bfloat16), file)
    return b.cast(layer, b.bfloat16)


@pytest.mark.parametrize(
    "way", ["choose", "grow", "overlay", "load", "choose, load", "split again, load"]
)
def test_small_updates_move_all_of_a_region_in_half_precision(b, file, way):
    layer, x = made_by(b, way, file), b.array(normal(5, 4))
    x = x.bfloat16() if b is TORCH else x.astype(MLX.bfloat16)
    b.snn.train_only(layer, "part")
    before = b.numpy(b.snn.leaf(layer, "weight:part"))
    b.step(layer, b.optimizer(layer, "Adam", 1e-5), lambda m: m(x).sum())
    assert (b.numpy(b.snn.leaf(layer, "weight:part")) != before).all()
    assert layer(x).dtype == b.bfloat16


def test_a_plain_split_or_a_given_dtype_keeps_half_precision(b):
    model = b.cast(b.mlp(), b.bfloat16)
    b.snn.split(model, "a", {"rows": at[:2]})
    b.snn.split(model, "b", {"rows": at[:2]}, overlay=True, dtype=b.bfloat16)
    b.snn.grow(model, "c", 1, dtype=b.bfloat16)
    assert {leaf.dtype for leaf in b.snn.leaves(model).values()} == {b.bfloat16}


def test_a_float16_region_is_not_narrowed_to_bfloat16(b, other, file):
    layer, base = (e.seeded(e.nn.Linear(4, 6)) for e in (b, other))
    b.snn.split(b.cast(layer, b.dtype("float16")), "weight", {"part": at[:2]})
    b.snn.save_regions(layer, file)
    other.snn.load_regions(other.cast(base, other.bfloat16), file)
    assert_equal(other.values(base)["weight:part"], b.values(layer)["weight:part"])
