"""oneDNN's products, whichever processor runs the tests."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dragon_exp.kernels import products
from tests.kernels import token_loop
from tests.support import assert_identical, assert_same_result

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def onednn(monkeypatch):
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    monkeypatch.setattr(products, "LEAST_FOR_ONEDNN", 1)


FORMS = {
    "plain": lambda i, j: torch.randn(2, i, j),
    "transposed": lambda i, j: torch.randn(2, j, i).mT,
    "shared": lambda i, j: torch.randn(i, j).expand(2, i, j),
    "sliced": lambda i, j: torch.randn(2, i + 1, j + 2)[:, 1:, :j],
}
form, size = st.sampled_from(list(FORMS)), st.integers(1, 40)


@given(left=form, right=form, i=size, j=size, k=size)
def test_products_of_any_strides(onednn, left, right, i, j, k):
    torch.manual_seed(0)
    a, b, total = FORMS[left](i, j), FORMS[right](j, k), torch.ones(2, i, k)
    expected = (a.double() @ b.double()).float()
    products.add_matmul_(total, a, b)
    torch.testing.assert_close(products.matmul(a[None], b[None])[0], expected)
    torch.testing.assert_close(total, expected + 1)


@pytest.mark.parametrize("name", token_loop.CASES)
def test_the_layer_matches_the_token_loop(onednn, name):
    case = token_loop.CASES[name]
    token_loop.assert_within(1e-4, token_loop.found(case, False, "cpu"), token_loop.exact(case))


def test_a_run_gives_the_same_result_and_resumes_exactly(lab, shared_lab, request):
    reference = shared_lab.reference()
    request.getfixturevalue("onednn")
    lab.train("trainer.stop_at=5")
    run = lab.train()
    assert_identical(run, lab.train(name="whole"))
    assert_same_result(run, reference)
