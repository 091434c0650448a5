import pytest

from tests.contract.backends import MLX, TORCH


@pytest.fixture(params=[TORCH, MLX], ids=["torch", "mlx"], scope="session")
def b(request):
    """The back end under test."""
    return request.param


@pytest.fixture(params=[TORCH, MLX], ids=["to-torch", "to-mlx"], scope="session")
def other(request):
    """The back end that loads what `b` saved."""
    return request.param
