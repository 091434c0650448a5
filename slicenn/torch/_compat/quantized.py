"""How bitsandbytes and torchao keep quantized weights. A new kind is a subclass of `Quantization`.

Neither library is imported unless a model holds its weights.
"""

from __future__ import annotations

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slicenn._core.elements import Shape
from slicenn._core.errors import SliceError
from slicenn._core.pickling import pickled_as
from slicenn.torch._compat.libraries import ancestor

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState
    from bitsandbytes.nn import Int8Params, Linear4bit, Linear8bitLt, Params4bit
    from torchao.utils import TorchAOBaseTensor

_TORCHAO = ("Int8Tensor", "Float8Tensor", "IntxUnpackedToInt8Tensor", "AffineQuantizedTensor")
_ACTIVATIONS = ("act_quant_kwargs", "activation_quantization", "act_pre_scale")
_SUPPORTED = "bitsandbytes' 4-bit or int8 linear layers, or torchao's weight-only formats"


class Quantization(ABC):
    """One library's quantized format. To pack is to quantize, and to unpack is to dequantize.

    The methods take the quantized parameter as an argument, since a model may replace it.
    """

    casts_back = False  # whether the layer gives its output the dtype of its input

    def shape(self, packed: Tensor) -> Shape:
        return tuple(packed.shape)

    def dtype(self, packed: Tensor) -> torch.dtype:
        """The dtype of the floats that the weight unpacks to."""
        return packed.dtype

    def compute_dtype(self, x: Tensor) -> torch.dtype:
        """The dtype that the layer casts this input to."""
        return x.dtype

    @abstractmethod
    def unpack(self, packed: Tensor) -> Tensor:
        """The weight's values, as a new tensor of floats."""

    @abstractmethod
    def copied(self, packed: Tensor) -> Callable[[], Tensor]:
        """Copy the weight, to the CPU if it can be. Returns a function that unpacks the copy."""

    @abstractmethod
    def times(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        """`F.linear` with the quantized weight, by the library's own kernel."""

    @abstractmethod
    def bits_per_value(self, packed: Tensor) -> int:
        """How many bits it stores a value in."""

    def packed_bits(self, packed: Tensor) -> Tensor:
        """An ordinary tensor that changes when the weight's values do."""
        return packed.detach()

    @abstractmethod
    def pack(self, values: Tensor, packed: Tensor) -> nn.Parameter:
        """Quantize `values` as `packed` is, into a parameter that can take its place."""

    def can_unpack(self, packed: Tensor) -> bool:
        """Whether `unpack` knows this variant of the format."""
        return True

    def check(self, packed: Tensor) -> None:  # noqa: B027
        """Raise if this variant of the format cannot hold regions."""

    def check_merge(self, packed: Tensor, requantize: bool, plain: type) -> None:  # noqa: B027
        """Raise if a layer of class `plain` cannot be packed again, or else become floats."""


class _Bitsandbytes(Quantization):
    def __init__(self, layer: Linear4bit | Linear8bitLt) -> None:
        self.layer = layer

    def check(self, packed: Tensor) -> None:
        if not isinstance(self.layer, nn.Linear):
            raise unsupported(type(self.layer).__name__)
        if self.layer._parameters.get("weight") is packed and _has_wrapped_forward(self.layer):
            raise SliceError(
                "something has wrapped its forward(), and would go on calling the one of "
                "bitsandbytes, which cannot compute with regions. Make the regions first."
            )

    def check_merge(self, packed: Tensor, requantize: bool, plain: type) -> None:
        if not requantize and not plain.__module__.startswith("bitsandbytes"):
            raise SliceError(
                f"a {plain.__name__} has no stock layer of floats to become. Pass "
                "requantize=True, or leave it split."
            )
        if not requantize and _has_wrapped_forward(self.layer):
            raise SliceError(
                "something has wrapped its forward(), and would go on calling the one for packed "
                "weights. Remove the wrapper, or pass requantize=True."
            )


def _has_wrapped_forward(layer: nn.Module) -> bool:
    """Whether the layer's `forward` is wrapped so that it could not follow a change of class.

    accelerate's hooks keep the method in an attribute of the layer, where a split replaces it.
    """
    methods = (value.__func__ for value in vars(layer).values() if isinstance(value, MethodType))
    return "forward" in vars(layer) and type(layer).forward not in methods


@pickled_as("torch.bitsandbytes_4bit")
class FourBit(_Bitsandbytes):
    """NF4 and FP4. Its parameter's shape, and perhaps its dtype, are those of the packing."""

    casts_back = True

    def state(self, packed: Params4bit) -> QuantState:
        """The scales and shape. A pickled or sharded parameter loses them; its layer does not."""
        return getattr(packed, "quant_state", None) or getattr(self.layer, "quant_state", None)

    def shape(self, packed: Params4bit) -> Shape:
        return tuple(self.state(packed).shape)

    def dtype(self, packed: Params4bit) -> torch.dtype:
        return self.state(packed).dtype

    def bits_per_value(self, packed: Params4bit) -> int:
        return 4

    def compute_dtype(self, x: Tensor) -> torch.dtype:
        return self.layer.compute_dtype or x.dtype

    def unpack(self, packed: Params4bit) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(packed.detach(), self.state(packed))

    def copied(self, packed: Params4bit) -> Callable[[], Tensor]:
        from bitsandbytes.functional import dequantize_4bit

        state = copy.deepcopy(self.state(packed))
        state.to("cpu")
        return functools.partial(dequantize_4bit, packed.detach().to("cpu", copy=True), state)

    def times(self, x: Tensor, packed: Params4bit, bias: Tensor | None) -> Tensor:
        from bitsandbytes import matmul_4bit

        bias = None if bias is None else bias.to(x.dtype)
        return matmul_4bit(x, packed.detach().t(), bias=bias, quant_state=self.state(packed))

    def pack(self, values: Tensor, packed: Params4bit) -> nn.Parameter:
        from bitsandbytes.nn import Params4bit

        # Packing replaces the layer's scales, which an interrupted merge would still need.
        state = packed.quant_state = self.state(packed)
        return Params4bit(
            values.to(state.dtype),
            requires_grad=False,
            blocksize=state.blocksize,
            compress_statistics=state.nested,
            quant_type=state.quant_type,
            quant_storage=packed.dtype,
            module=self.layer,
        ).to(values.device)


@pickled_as("torch.bitsandbytes_int8")
class EightBit(_Bitsandbytes):
    """LLM.int8. Its scales move from the parameter to the layer at the first forward pass."""

    def scales(self, packed: Int8Params) -> Tensor:
        on_parameter = getattr(packed, "SCB", None)
        return (self.layer.state.SCB if on_parameter is None else on_parameter).to(packed.device)

    def dtype(self, packed: Int8Params) -> torch.dtype:
        return torch.float32

    def bits_per_value(self, packed: Int8Params) -> int:
        return 8

    def unpack(self, packed: Int8Params) -> Tensor:
        return packed.detach() * (self.scales(packed)[:, None] / 127)

    def copied(self, packed: Int8Params) -> Callable[[], Tensor]:
        bits, scales = packed.detach().to("cpu", copy=True), self.scales(packed).cpu() / 127
        return lambda: bits * scales[:, None]

    def times(self, x: Tensor, packed: Int8Params, bias: Tensor | None) -> Tensor:
        from bitsandbytes import MatmulLtState, matmul

        state = MatmulLtState()
        state.CB, state.SCB, state.has_fp16_weights = packed.detach(), self.scales(packed), False
        state.threshold, state.is_training = self.layer.state.threshold, self.layer.training
        return matmul(x, packed, state=state, bias=None if bias is None else bias.to(x.dtype))

    def pack(self, values: Tensor, packed: Int8Params) -> nn.Parameter:
        from bitsandbytes.nn import Int8Params

        # The old weight takes its scales back, and so stays whole if the merge is interrupted.
        packed.CB, packed.SCB = packed.data, self.scales(packed)
        self.layer.state.reset_grads()
        return Int8Params(values.cpu(), requires_grad=False).to(values.device)


@pickled_as("torch.torchao")
class Torchao(Quantization):
    """A tensor subclass that has the shape and dtype of the floats that it stands for."""

    def unpack(self, packed: TorchAOBaseTensor) -> Tensor:
        if type(packed).__name__ in _TORCHAO:
            return packed.detach().dequantize().to(packed.dtype)
        return by_product(packed)

    def copied(self, packed: TorchAOBaseTensor) -> Callable[[], Tensor]:
        kept = packed.detach().clone()
        return functools.partial(self.unpack, kept.to("cpu") if self.can_pack(packed) else kept)

    def times(self, x: Tensor, packed: TorchAOBaseTensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, packed.detach() if packed.requires_grad else packed, bias)

    def bits_per_value(self, packed: TorchAOBaseTensor) -> int:
        """From a name such as `torch.int3` or `Int8Tensor`. Its other formats have 4 or more."""
        name = str(getattr(packed, "target_dtype", type(packed).__name__))
        return next((int(letter) for letter in name if letter.isdecimal()), 4)

    def packed_bits(self, packed: TorchAOBaseTensor) -> Tensor:
        """The integers alone, since a cast of the model rounds the scales."""
        while hasattr(packed, "__tensor_flatten__"):
            packed = getattr(packed, packed.__tensor_flatten__()[0][0])
        return packed

    def check(self, packed: TorchAOBaseTensor) -> None:
        name = type(packed).__name__
        if name not in _TORCHAO and not name.startswith("Int4"):
            raise unsupported(name)
        if any(getattr(packed, option, None) is not None for option in _ACTIVATIONS):
            raise unsupported(f"{name} that also quantizes or scales activations")

    def can_unpack(self, packed: TorchAOBaseTensor) -> bool:
        name = type(packed).__name__
        return name in _TORCHAO or (name.startswith("Int4") and packed.dim() == 2)

    def can_pack(self, packed: TorchAOBaseTensor) -> bool:
        return type(packed).__name__ in _TORCHAO[:3]

    def check_merge(self, packed: TorchAOBaseTensor, requantize: bool, plain: type) -> None:
        if requantize and not self.can_pack(packed):
            raise SliceError(
                f"a {type(packed).__name__} does not record how it was packed. Pass "
                "requantize=False, then call torchao's quantize_()."
            )

    def pack(self, values: Tensor, packed: TorchAOBaseTensor) -> nn.Parameter:
        from torchao.quantization import MappingType, PerGroup, PerRow, PerTensor

        cls, (rows, columns) = type(packed), packed.block_size
        zeros = getattr(packed, "zero_point", None)
        mapping = MappingType["ASYMMETRIC" if zeros is not None and zeros.any() else "SYMMETRIC"]
        by_row = PerRow() if columns == packed.shape[1] else PerGroup(columns)
        granularity, values = PerTensor() if rows > 1 else by_row, values.to(packed.dtype)
        if cls.__name__ == "Int8Tensor":
            made = cls.from_hp(values, granularity, mapping_type=mapping)
        elif cls.__name__ == "Float8Tensor":
            made = cls.from_hp(values, packed.qdata.dtype, granularity)
        else:
            made = cls.from_hp(values, (rows, columns), packed.target_dtype, mapping_type=mapping)
        return nn.Parameter(made, requires_grad=False)


def by_product(packed: Tensor) -> Tensor:
    """The values of a matrix that offers nothing but its product, as torchao's int4 formats."""
    with torch.no_grad(), torch.autocast(packed.device.type, enabled=False):
        identity = torch.eye(packed.shape[1], dtype=packed.dtype, device=packed.device)
        return F.linear(identity, packed).t().contiguous()


def quantization_of(layer: nn.Module, name: str, parameter: Tensor) -> Quantization | None:
    """How that parameter of the layer is packed, if it is."""
    if is_torchao(parameter):
        return Torchao()
    cls: type = type(layer)
    if name != "weight" or not is_bitsandbytes(cls) or _is_floats(layer, parameter):
        return None
    if parameter.dtype == torch.int8:
        return EightBit(layer)
    state = FourBit(layer).state(parameter)
    if getattr(state, "packing_format_for_cpu", False):
        _undo_cpu_repacking(layer, state)
    return None if state is None else FourBit(layer)


def repacks_in_eval_mode(module: nn.Module) -> bool:
    """On some CPUs a 4-bit layer does, for good, and then passes no gradient. It has no dropout."""
    return bool(vars(module).get("support_avx512bf16_for_cpu"))


def _undo_cpu_repacking(layer: Linear4bit, state: QuantState) -> None:
    """Undo the layout that bitsandbytes gives a 4-bit layer for inference on some CPUs.

    The layer undoes it in `state_dict()`, but leaves scales that are not nested transposed.
    """
    with torch.inference_mode(False), torch.no_grad():  # the decoding may have been in that mode
        layer.state_dict()
        if state.absmax.dim() == 2:
            state.absmax = state.absmax.t().flatten().to(torch.float32, copy=True)


def was_unpacked(layer: nn.Module) -> bool:
    """Whether the layer was made for a quantized weight, and a merge has given it floats."""
    # torchao marks a layer by giving it an `extra_repr` of its own.
    cls: type = type(layer)
    is_marked = "torchao" in _module_of(vars(layer).get("extra_repr")) or is_bitsandbytes(cls)
    return is_marked and _is_floats(layer, layer._parameters.get("weight"))


def become_floats(layer: nn.Module, cls: type) -> type:
    """Drop what a quantization library left on a layer of class `cls`. Returns its stock class."""
    vars(layer).pop("extra_repr", None)
    if not is_bitsandbytes(cls):
        return cls
    stock = vars(nn.Linear(1, 1, device="meta"))
    for name, value in list(vars(layer).items()):
        if name not in stock and name[0] != "_" and not callable(value):  # accelerate wraps forward
            del vars(layer)[name]
    return nn.Linear


def _is_floats(layer: nn.Module, weight: Tensor | None) -> bool:
    """Whether it is an ordinary weight. A 4-bit one may be stored as floats, in another shape."""
    if type(weight) is not nn.Parameter or not weight.is_floating_point():
        return False
    is_linear = isinstance(layer, nn.Linear)
    return not is_linear or weight.shape == (layer.out_features, layer.in_features)


def _module_of(method: object) -> str:
    function = getattr(method, "__func__", method)
    return getattr(getattr(function, "func", function), "__module__", None) or ""


def is_torchao(tensor: Tensor) -> bool:
    return type(tensor).__module__.startswith("torchao")


@functools.cache  # it is asked many times for each tensor in a save
def is_bitsandbytes(cls: type) -> bool:
    return any(base.__module__.startswith("bitsandbytes") for base in cls.__mro__)


def packed_linear_class(cls: type) -> type | None:
    """bitsandbytes' linear layer, if `cls` derives from one."""
    four_bit = ancestor(cls, "bitsandbytes", "Linear4bit")
    return four_bit or ancestor(cls, "bitsandbytes", "Linear8bitLt")


def unsupported(kind: str) -> SliceError:
    return SliceError(
        f"it is quantized as a {kind}, which cannot hold regions. Use {_SUPPORTED}, or keep this "
        "layer as floats."
    )
