"""mlx-lm reads an export as it reads the checkpoint, which has its makers' spelling."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import transformers as tf

from slicenn import hf
from tests.hf.checkpoints import PROBE
from tests.hf.export.test_published import trained
from tests.hf.models import outputs
from tests.hf.published import publish


@pytest.mark.parametrize("kind", ["decoder", "experts"])
def test_mlx_lm_gives_the_trained_logits(kind, tmp_path, request):
    mx.disable_compile()  # which takes seconds on a CPU
    request.addfinalizer(mx.enable_compile)
    model, tokenizer = trained(publish(kind, tmp_path / "base"), tf.AutoModelForCausalLM)
    hf.export_merged(model, tokenizer, tmp_path / "served")
    served, _ = mlx_lm.load(tmp_path / "served")
    np.testing.assert_allclose(served(mx.array([PROBE]))[0], outputs(model, PROBE), atol=1e-4)
