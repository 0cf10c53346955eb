"""The head and the loss together, against whole logits in fp64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dragon_exp.data.contracts import IGNORE
from dragon_exp.kernels import head
from tests.support import DEVICES, needs_gpu


def whole(stream, matrix, targets):
    logits = (stream @ matrix).flatten(0, 1)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORE, reduction="sum")


def inputs(tokens, width, vocab, masked=0.3, device="cpu"):
    torch.manual_seed(0)
    targets = torch.randint(vocab, (2, tokens)).masked_fill(torch.rand(2, tokens) < masked, IGNORE)
    found = torch.randn(2, tokens, width), torch.randn(width, vocab) * 3 / width**0.5, targets
    return [x.to(device) for x in found]


def results(function, stream, matrix, targets, dtype, wanted=(True, True), autocast=None):
    leaves = [
        x.to(dtype, copy=True).requires_grad_(w)
        for x, w in zip((stream, matrix), wanted, strict=True)
    ]
    with torch.autocast(stream.device.type, autocast, enabled=autocast is not None):
        loss = function(*leaves, targets)
    if any(wanted):
        (0.25 * loss).backward()
    return [loss, *(x.grad for x in leaves)]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", {"cuda": 1, "other": 1})


@given(
    tokens=st.integers(0, 200),
    width=st.integers(1, 9),
    vocab=st.integers(1, 70),
    masked=st.sampled_from([0, 0.3, 1]),
    wanted=st.tuples(st.booleans(), st.booleans()),
)
def test_loss_and_gradients_at_any_size(small_chunks, tokens, width, vocab, masked, wanted):
    arguments = *inputs(tokens, width, vocab, masked), torch.float64, wanted
    torch.testing.assert_close(
        results(head.summed_cross_entropy, *arguments), results(whole, *arguments)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_it_errs_at_most_twice_as_much_as_whole_logits_and_repeats(small_chunks, device, dtype):
    given = inputs(149, 24, 50257 if device == "cuda" else 1031, device=device)
    exact, plain = (
        results(whole, *given, x, autocast=dtype) for x in (torch.float64, torch.float32)
    )
    found, again = (
        results(head.summed_cross_entropy, *given, torch.float32, autocast=dtype) for _ in range(2)
    )
    for ours, repeated, theirs, right in zip(found, again, plain, exact, strict=True):
        assert ours.equal(repeated)
        assert (ours - right).norm() <= 2 * (theirs - right).norm() + 1e-5 * right.norm()


def test_the_padding_that_a_gpu_needs_changes_nothing():
    stream, matrix, targets = inputs(5, 4, 37, masked=0)
    padded = head._cast_and_padded(matrix.T, torch.float32, head.ALIGNMENT)
    logits = stream.flatten(0, 1) @ padded.T
    losses = head.get_steps(False).cross_entropy_(logits, targets.flatten(), 37, True)
    loss, d_stream, _ = results(whole, stream, matrix, targets, torch.float32)
    torch.testing.assert_close(losses.sum(), loss)
    torch.testing.assert_close(0.25 * logits @ padded, d_stream.flatten(0, 1))


@needs_gpu
def test_it_holds_one_chunk_of_logits():
    given = inputs(16384, 256, 50257, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results(head.summed_cross_entropy, *given, torch.float32, autocast=torch.bfloat16)
    assert torch.cuda.max_memory_allocated() - before < 2**30  # all of them take 6.1 GiB in fp32
