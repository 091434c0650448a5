"""A run under DeepSpeed, whose checkpoints hold the regions and not the base.

DeepSpeed computes with all parameters in one dtype, and updates fp32 copies of its own. So
regions are narrowed for the run, and their exact values go into those copies and are saved
from them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn

from slicenn._core.partition import REST
from slicenn.torch._compat import internals, zero
from slicenn.torch._module.split_module import using_regions_format
from slicenn.torch._module.weights import ModelIndex


class DeepSpeedRun:
    """Made before DeepSpeed takes the model. Every rank must call each method."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        index = ModelIndex(model)
        small = [x.array for x in index.leaves() if x.name != REST or index.is_adapter(x.weight)]
        # The regions and adapters: their dtypes, and their values unless DeepSpeed updates them.
        self._dtypes = {parameter: parameter.dtype for parameter in small}
        self._exact = {p: zero.updated_values(p).detach().to("cpu", copy=True) for p in small}

    @contextlib.contextmanager
    def starting(self, resumes: bool) -> Iterator[None]:
        """A block in which DeepSpeed takes the model, and loads its checkpoint if it `resumes`."""
        with contextlib.ExitStack() as stack:
            for weight in ModelIndex(self._model).weights:
                split, dtype = weight.split, weight.dtype
                if split is None:
                    continue
                for name in split.region_dtypes:
                    weight.array(name).data = weight.array(name).data.to(dtype)
                # Or else DeepSpeed's move of the model to its device would widen them again.
                stack.callback(setattr, split, "region_dtypes", split.region_dtypes)
                split.region_dtypes = {}
            stack.enter_context(using_regions_format(self._model.modules()))
            if resumes:
                stack.enter_context(self.loading())
            yield

    def begin(self, resumed: bool) -> None:
        """Give DeepSpeed's fp32 copies the bits that narrowing has lost."""
        for parameter in [parameter for parameter in self._exact if parameter.requires_grad]:
            values = self._exact.pop(parameter)
            if not resumed:
                zero.set_updated_values(parameter, values)

    @contextlib.contextmanager
    def exact_values(self) -> Iterator[None]:
        """A block in which the model's regions, adapters and all that trains are whole tensors."""
        values: dict[Tensor, Tensor] = {}
        for parameter in self._model.parameters():
            dtype = self._dtypes.get(parameter, parameter.dtype)
            if parameter in self._exact:
                values[parameter] = self._exact[parameter]
            elif parameter.requires_grad or parameter in self._dtypes:
                values[parameter] = zero.updated_values(parameter).detach().to("cpu", dtype)
        with _replacing(self._model, values):
            yield

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """A block in which DeepSpeed's checkpoint gets the model's buffers, and no parameter.

        It restores what trains from its fp32 copies.
        """
        parameters = {name for name, _ in self._model.named_parameters(remove_duplicate=False)}

        def drop_parameters(
            _: nn.Module, state: dict[str, Tensor], prefix: str, __: object
        ) -> None:
            for name in parameters:
                state.pop(prefix + name, None)

        with (
            using_regions_format(self._model.modules()),
            self._model.register_state_dict_post_hook(drop_parameters),
        ):
            yield

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """A block in which DeepSpeed loads a checkpoint that was written within `saving`."""
        # `Trainer` has it load strictly.
        with self._model.register_load_state_dict_post_hook(
            lambda _, problems: problems.missing_keys.clear()
        ):
            yield
        for parameter in self._model.parameters():
            zero.refresh(parameter)


@contextlib.contextmanager
def _replacing(model: nn.Module, values: dict[Tensor, Tensor]) -> Iterator[None]:
    """A block in which the model has new parameters with these values in place of those."""
    new = {old: nn.Parameter(tensor, old.requires_grad) for old, tensor in values.items()}
    with contextlib.ExitStack() as stack:
        for table in map(internals.own_parameters, model.modules()):
            for name, old in list(table.items()):
                if old in new:
                    stack.callback(table.__setitem__, name, old)
                    table[name] = new[old]
        yield
