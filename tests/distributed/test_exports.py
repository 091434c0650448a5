"""Exports of a transformers model that FSDP2 has sharded."""

import pytest
import torch.distributed as dist
import transformers as tf
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from slicenn import SliceError, hf
from tests.distributed.models import mesh
from tests.hf.checkpoints import PROBE, full_disk, make_base, trained_from
from tests.hf.models import outputs


def export_sharded(base, folder):
    model, tokenizer = trained_from(base)
    expected = outputs(model, PROBE)
    fully_shard(model, mesh=mesh())
    # The first rank fails in the middle of the weights, and the other must not wait for it.
    with pytest.raises(SliceError, match="cannot write there"), full_disk(3_000):
        hf.export_merged(model, tokenizer, folder)
    dist.barrier()
    assert not folder.exists()
    dist.barrier()
    hf.export_merged(model, tokenizer, folder)
    assert_close(outputs(tf.AutoModelForCausalLM.from_pretrained(folder), PROBE), expected)


def test_every_rank_gathers_and_the_first_one_writes(on_two_ranks, tmp_path):
    on_two_ranks(export_sharded, make_base(tmp_path / "base"), tmp_path / "served")
