"""Trainers on the two ranks, as a launcher would set them up."""

import contextlib
import os
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch.distributed.fsdp import FSDPModule

# What `Trainer` asks for by default, and what `accelerate config` proposes.
PLUGINS = {
    "fsdp2": {"fsdp_version": 2, "state_dict_type": "FULL_STATE_DICT"},
    "fsdp2-sharded": {
        "fsdp_version": 2,
        "state_dict_type": "SHARDED_STATE_DICT",
        "cpu_ram_efficient_loading": True,
    },
    "fsdp1": {"fsdp_version": 1, "use_orig_params": True},
}


@contextlib.contextmanager
def launched():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    variables |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    with mock.patch.dict(os.environ, variables), warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*with_regions.*")
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


def spread(cls, engine):
    """accelerate turns FSDP on only for accelerators, so on processors this does it."""
    AcceleratorState._reset_state(reset_partial_state=True)
    if engine == "ddp":
        return cls

    class Sharding(cls):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            state, options = AcceleratorState(), PLUGINS[engine]
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            state.fsdp_plugin = FullyShardedDataParallelPlugin(
                auto_wrap_policy="transformer_based_wrap", **options
            )
            if state.mixed_precision != "no":
                state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
            state.device = PartialState().device = torch.device("cpu")  # FSDP1 refuses "cpu:0"
            self.is_fsdp_enabled = True

        def training_step(self, *args, **kwargs):
            assert engine == "fsdp1" or isinstance(self.model, FSDPModule)
            return super().training_step(*args, **kwargs)

    return Sharding
