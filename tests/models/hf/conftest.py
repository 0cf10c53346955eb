import pytest
import torch

pytest.register_assert_rewrite("tests.models.hf.support")

from tests.models.hf.support import save_model  # noqa: E402


@pytest.fixture(scope="session")
def llama(tmp_path_factory, corpora):
    """Its weights are tied, and stored in bf16. The folder's name has a space."""
    folder = tmp_path_factory.mktemp("hub") / "a llama"
    return save_model(folder, corpora / "text.txt", dtype=torch.bfloat16)


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory, corpora):
    """Its config asks for dropout, and it has 32 positions."""
    return save_model(tmp_path_factory.mktemp("gpt2"), corpora / "text.txt", "gpt2")
