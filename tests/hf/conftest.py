import pytest
import torch

from tests.hf.models import tiny_tokenizer


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tokens.safetensors"
