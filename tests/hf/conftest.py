import os
from unittest import mock

import pytest
import torch

from tests.hf.models import tiny_tokenizer


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def environment():
    """transformers 4 leaves one run's mixed precision there, for the next run to find."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tokens.safetensors"


@pytest.fixture
def base(tmp_path):
    return tmp_path / "base"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "saved"
