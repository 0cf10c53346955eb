"""The fake device and the memory tracker, against worked sizes. Both use torch's private API."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor

from dragon_exp.hardware.devices import deterministic_kernels
from dragon_exp.kernels import executors
from dragon_exp.tracing.allocator import MIB, Allocator
from dragon_exp.tracing.fake_tensors import DEVICE, UntraceableError, fake_mode
from dragon_exp.tracing.memory_tracker import KINDS, MemoryTracker


def left_by(function, accelerator):
    """The bytes that stay alive with the result, for a bf16 input of 2^20 elements."""
    tracker = MemoryTracker()
    with fake_mode(accelerator), torch.autocast("cpu", torch.bfloat16):
        x = torch.empty(1, 4, 4096, 64, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
        with tracker.recording():
            tracker.track(x, None)
            result = function(x)
            return (sum(tracker.alive()) - x.nbytes) / 2**20, result.dtype


def test_a_tensor_counts_while_any_view_of_it_lives():
    tracker = MemoryTracker(alignment=512)
    with fake_mode("cpu"), tracker.recording():
        view = torch.empty(2**40, device=DEVICE)[:1]
        small, on_host = torch.tensor([1, 2], device=DEVICE), view.to("cpu")
        del view
        tracker.mark("state", small + small)
    assert tracker.history().sum(1).max() == 4 * 2**40 + 512
    assert tracker.history()[-1].tolist() == [0, 0, 0, 0, 512, 512]
    assert tracker.block_of(on_host).on_device is False


def test_a_shared_weights_gradients_are_summed_in_place():
    tracker = MemoryTracker()
    with fake_mode("cpu"), tracker.recording():
        weight = nn.Parameter(torch.empty(1000, device=DEVICE))
        tracker.phase = "passes"
        sum((weight * factor).sum() for factor in (2, 3, 4)).backward()
    assert tracker.history()[:, KINDS.index("gradients")].max() == 2 * 4000


def test_attention_with_dropout_keeps_no_scores_on_cuda():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1, is_causal=True)

    assert left_by(attend, "cuda")[0] == pytest.approx(2 + 4 * 4096 * 4 / 2**20, abs=0.01)
    assert left_by(attend, "cpu")[0] > 4 * 4096 * 4096 * 4 / 2**20


def test_repeatable_attention_sums_a_gradient_for_each_split():
    def peak(kernels):
        tracker = MemoryTracker()
        with fake_mode("cuda"), tracker.recording(), kernels():
            x = torch.empty(1, 4, 128, 64, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
            F.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()
        return tracker.history().sum(1).max()

    # 132 multiprocessors over 4 heads
    assert peak(deterministic_kernels) - peak(nullcontext) == (33 - 1) * 4 * 128 * 64 * 4


def test_dropout_and_autocast_are_cudas():
    assert [left_by(F.dropout, each)[0] for each in ("cuda", "cpu")] == [2 + 1, 2 + 2]
    for function in (
        torch.exp,
        torch.sum,
        lambda x: x.softmax(-1),
        lambda x: F.layer_norm(x, [64]),
    ):
        dtypes = [left_by(function, each)[1] for each in ("cuda", "cpu")]
        assert dtypes == [torch.float32, torch.bfloat16]


def test_torch_is_as_before_after_a_failure():
    make = torch.tensor
    with (
        pytest.raises(UntraceableError, match=r"needs values, at test_memory_tracker\.py"),
        fake_mode("cuda"),
    ):
        torch.rand(2).sum().item()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.zeros(1, dtype=torch.bfloat16).exp().tolist() == [1]
        assert torch.zeros(1, dtype=torch.bfloat16).exp().dtype == torch.bfloat16
    assert torch.tensor is make
    assert executors.choose_executor("auto", torch.device("cpu")) == "chunked"


def test_fake_mode_leaves_no_attribute_of_torch_changed():
    def attributes():
        return [dict(vars(owner)) for owner in (FakeTensor, torch.UntypedStorage)]

    before, functions = attributes(), (torch.as_tensor, torch.utils.swap_tensors)
    with fake_mode("cuda"), MemoryTracker().recording():
        assert attributes() != before
    assert attributes() == before and (torch.as_tensor, torch.utils.swap_tensors) == functions


def test_the_allocator_cuts_joins_and_keeps_segments():
    allocator = Allocator()
    small, medium, large = (allocator.allocate(n, "a") for n in (512, 3 * MIB, 31 * MIB))
    assert allocator.reserved == (2 + 20 + 32) * MIB
    allocator.free(large)
    first, second = allocator.allocate(18 * MIB, "a"), allocator.allocate(12 * MIB, "a")
    assert allocator.reserved == 54 * MIB
    for piece in (small, medium, first):
        allocator.free(piece)
    allocator.empty_cache()
    assert allocator.reserved == 32 * MIB  # which the second keeps from being given back
    allocator.free(second)
    assert allocator.allocate(32 * MIB, "a").segment == large.segment
    allocator.allocate(512, "b")
    assert (allocator.reserved, allocator.most) == (34 * MIB, 54 * MIB)
