import pytest

pytest.register_assert_rewrite("tests.inference.export.support")

from tests.inference.export.support import EXAMPLES  # noqa: E402
from tests.support import Lab  # noqa: E402


@pytest.fixture(scope="session")
def export_lab(tmp_path_factory, corpora):
    return Lab(tmp_path_factory.mktemp("exports"), corpora)


@pytest.fixture(autouse=True)
def examples_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
