import gc

import mlx.core as mx
import pytest


@pytest.fixture
def uncompiled():
    """On a CPU, every fused kernel costs a run of the C++ compiler. Small models pay for that."""
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture
def quick_collections():
    """Spares `gc.collect()` all that the frameworks and earlier tests have allocated."""
    gc.freeze()
    yield
    gc.unfreeze()
