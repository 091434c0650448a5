"""Every format of bitsandbytes and torchao, against the stock layer and against its floats."""

import copy
import gc
import subprocess
import sys
import weakref

import bitsandbytes as bnb
import pytest
import torch
import torchao.quantization as ao
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import slicenn.torch as snn
from slicenn import SliceError, at
from slicenn.torch._compat.quantized import by_product
from tests.contract.backends import normal
from tests.torch.helpers import backward, bf16_autocast
from tests.torch.module.test_drop_in import through_torch_save

pytestmark = pytest.mark.filterwarnings("ignore:MatMul8bitLt")  # it casts its inputs to fp16


def with_bnb(cls, **options):
    def quantize(layer):
        packed = cls(128, 32, **options)
        packed.load_state_dict(layer.state_dict())
        packed.support_avx512bf16_for_cpu = False
        return packed.to(layer.weight.device)

    return quantize


def with_torchao(config):
    def quantize(layer):
        ao.quantize_(layer, config)
        return layer

    return quantize


FORMATS = {
    "nf4": with_bnb(bnb.nn.Linear4bit, quant_type="nf4"),
    "fp4": with_bnb(bnb.nn.Linear4bit, quant_type="fp4", compress_statistics=False),
    "nf4 stored as bf16": with_bnb(
        bnb.nn.Linear4bit, quant_type="nf4", quant_storage=torch.bfloat16
    ),
    "int8": with_bnb(bnb.nn.Linear8bitLt, has_fp16_weights=False),
    "torchao int8": with_torchao(ao.Int8WeightOnlyConfig()),
    "torchao fp8": with_torchao(ao.Float8WeightOnlyConfig()),
    "torchao int4": with_torchao(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
}
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
X = torch.tensor(normal(6, 128))


def floats():
    torch.manual_seed(0)
    return nn.Linear(128, 32)


@pytest.fixture(params=FORMATS)
def make(request):
    return lambda: FORMATS[request.param](floats())


def tolerances(layer):
    """LLM.int8 also rounds its inputs."""
    return {"atol": 0.05 if isinstance(layer, bnb.nn.Linear8bitLt) else 1e-4, "rtol": 0}


def stored(layer):
    tensors = dict(layer.state_dict())
    if hasattr(weight := tensors["weight"], "__tensor_flatten__"):
        tensors |= {"weight": weight.qdata, "scale": weight.scale}
    return {k: v.flatten().view(torch.uint8).tolist() for k, v in tensors.items() if ":" not in k}


def trained(layer, unit="inputs"):
    snn.choose(layer, "", share=1 / 8, unit=unit)
    snn.train_only(layer, "weight:chosen")
    optimizer = torch.optim.SGD(snn.param_groups(layer, {}), lr=0.01, weight_decay=1.0)
    for _ in range(2):
        optimizer.zero_grad()
        layer(X.to(torch.get_default_device())).sin().sum().backward()
        optimizer.step()
    return layer


@pytest.mark.parametrize("unit", ["inputs", "outputs"])
def test_it_trains_as_its_floats_do_and_keeps_its_bytes(make, unit):
    layer, stock, dense = make(), make(), floats()
    with torch.no_grad():
        dense.weight.copy_((stock(torch.eye(128)) - stock.bias).t())
    snapshot = snn.snapshot(layer)
    assert snn.summary(layer).total == 32 * 128 + 32
    trained(layer, unit)
    assert_close(backward(layer, X), backward(trained(dense, unit), X), **tolerances(stock))
    assert list(snapshot.moved()) == ["weight:chosen"]
    assert snn.summary(layer).trainable == 32 * 128 // 8
    assert stored(layer) == stored(stock)
    with snn.disabled(layer):
        assert torch.equal(layer(X), stock(X))
    snn.unload(layer)
    assert type(layer) is type(stock)
    assert stored(layer) == stored(stock)
    assert torch.equal(layer(X), stock(X))


class Copies(TorchDispatchMode):
    """Watches each tensor of floats that is as large as the weight."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.dtype in FLOATS and result.numel() >= 4096:
            self.made.append(weakref.ref(result.untyped_storage()))
        return result


def test_no_float_copy_outlives_a_pass(make):
    layer = trained(make())
    with Copies() as seen:
        y = layer(X.clone().requires_grad_())
        gc.collect()
        assert not any(ref() is not None for ref in seen.made)
        y.sum().backward()
    assert seen.made
    assert not any(ref() is not None for ref in seen.made)


@pytest.mark.parametrize("clone", [copy.deepcopy, through_torch_save])
def test_a_copy_computes_and_unloads_alike(make, clone):
    layer = trained(make())
    vars(layer).pop("extra_repr", None)  # torchao puts one there that no pickle can hold
    twin = clone(layer)
    assert torch.equal(twin(X), layer(X))
    snn.unload(twin)
    assert torch.equal(twin(X), make()(X))


def test_checkpointing_and_autocast(make):
    layer = trained(make())
    expected = backward(layer, X)
    assert_close(backward(lambda x: checkpoint(layer, x, use_reentrant=False), X), expected)
    found = backward(bf16_autocast()(layer), X)
    assert_close(found, expected, atol=0.1, rtol=0, check_dtype=False)


@pytest.mark.parametrize("name", ["nf4", "torchao int8"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.on_cpu  # the compiler cannot trace bitsandbytes under a default device
def test_compiled(name):
    torch.compiler.reset()
    layer = trained(FORMATS[name](floats()))
    compiled = torch.compile(layer, backend="aot_eager")
    assert_close(backward(compiled, X.cpu()), backward(layer, X.cpu()))


@pytest.mark.parametrize("requantize", [False, True])
def test_merging(make, requantize):
    layer = trained(make())
    expected = layer(X)
    snn.merge(layer, requantize=requantize)
    assert type(layer) is (type(make()) if requantize else nn.Linear)
    assert (type(layer.weight) is nn.Parameter) != requantize
    assert (layer(X) - expected).norm() < (0.2 if requantize else 0.02) * expected.norm()


@pytest.mark.parametrize("name", [name for name in FORMATS if "torchao" in name])
def test_quantizing_after_a_split_packs_rest_alone(name):
    layer, stock = trained(floats()), FORMATS[name](floats())
    values = snn.leaf(layer, "chosen").detach().clone()
    FORMATS[name](layer)
    assert torch.equal(snn.leaf(layer, "chosen"), values)
    twin = FORMATS[name](floats())
    snn.choose(twin, "", share=1 / 8)
    snn.leaf(twin, "chosen").data.copy_(values)
    assert_close(layer(X), twin(X))
    snn.unload(layer)
    assert stored(layer) == stored(stock)


def test_a_format_that_offers_only_its_product():
    weight = FORMATS["torchao int4"](floats()).weight
    assert_close(by_product(weight), weight.dequantize())


def test_other_formats_are_refused_by_name():
    dynamic = with_torchao(ao.Int8DynamicActivationInt8WeightConfig())(floats())
    with pytest.raises(SliceError, match="Int8Tensor that also quantizes"):
        snn.choose(dynamic, "")
    with pytest.raises(SliceError, match="as a Embedding4bit"):
        snn.split(bnb.nn.Embedding4bit(8, 64).to("cpu"), "", {"top": at[0]})


def test_neither_library_is_imported_for_floats():
    code = (
        "import sys, torch, slicenn as s; m = torch.nn.Linear(4, 4); s.choose(m, ''); "
        "m(torch.ones(4)); s.summary(m); s.unload(m); "
        "sys.exit(bool({'bitsandbytes', 'torchao'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_that_was_reordered_for_decoding_keeps_its_values_and_trains(nested, mode):
    layer = with_bnb(bnb.nn.Linear4bit, quant_type="nf4", compress_statistics=nested)(floats())
    weight = layer.weight
    expected = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
    with mode():  # as its forward pass does in eval mode, on a processor with AVX512-BF16
        reorder = bnb.functional._convert_weight_packed_for_cpu
        weight.data = reorder(weight.data, weight.quant_state)[0]
    snn.choose(layer, share=0.1)
    assert_close(layer.weight.clone(), expected, atol=0, rtol=0.01)  # it rounds scales to bf16
    layer(X.clone().requires_grad_()).sum().backward()
    assert snn.leaf(layer, "chosen").grad.any()


@pytest.mark.parametrize("name", ["nf4", "int8", "torchao int8"])
def test_a_stock_checkpoint_sets_the_regions_too(name):
    layer, stock = FORMATS[name](floats()), FORMATS[name](floats())
    snn.choose(layer, share=0.1)
    nn.init.ones_(snn.leaf(layer, "chosen"))
    report = layer.load_state_dict(stock.state_dict(), strict=False)  # 4 bits has further keys
    assert not report.missing_keys
    snn.choose(stock, share=0.1)
    assert torch.equal(layer(X), stock(X))


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_merge_that_is_interrupted_while_packing_loses_nothing(kind, monkeypatch):
    def interrupted(self, *args, **kwargs):
        quantize(self, *args, **kwargs)
        raise KeyboardInterrupt

    layer = FORMATS[kind](floats())
    layer(X)  # an 8-bit layer now has the scales, and its weight has none
    if kind == "nf4":
        layer.weight.quant_state = None  # likewise, as FSDP leaves it
    cls = {"nf4": bnb.nn.Params4bit, "int8": bnb.nn.Int8Params}[kind]
    snn.split(layer, "", {"part": at[:, [1, 5]]})
    snn.leaf(layer, "part").data += 0.1
    expected, quantize = layer(X), cls._quantize
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cls, "_quantize", interrupted)
        snn.merge(layer, requantize=True)
    assert torch.equal(layer(X), expected)
    snn.merge(layer, requantize=True)
    assert_close(layer(X), expected, atol=0.3, rtol=0)
