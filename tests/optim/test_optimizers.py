import pytest
import torch

from dragon_exp import UsageError
from dragon_exp.optim import optimizers
from dragon_exp.optim.build import muon_matrices
from dragon_exp.optim.config import MuonConfig
from dragon_exp.optim.optimizers import SGD, AdamW, Muon
from tests.support import DEVICES


def descend(make, shape=(12, 20), steps=6):
    """The change in two tensors, of which the second has no gradient in steps 2 and 3."""
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(2, *shape, generator=generator)
    parameters = [torch.nn.Parameter(x.clone()) for x in start]
    optimizer = make(parameters)
    for step in range(steps):
        for index, p in enumerate(parameters):
            gradient = torch.randn(shape, generator=generator).mT.contiguous().mT
            p.grad = None if index and step in (2, 3) else gradient
        optimizer.step()
    return torch.stack(parameters).detach() - start


def muon(**options):
    return lambda p: Muon([{"params": p, "muon": True}], **{"lr": 0.02} | options)


def test_adamw_and_sgd_equal_torchs():
    adam = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3}
    torch.testing.assert_close(
        descend(lambda p: AdamW(p, **adam)), descend(lambda p: torch.optim.AdamW(p, **adam))
    )
    for momentum in (0, 0.9):
        sgd = {"lr": 0.1, "momentum": momentum, "weight_decay": 0.3}
        ours, theirs = (descend(lambda p, k=k, o=sgd: k(p, **o)) for k in (SGD, torch.optim.SGD))
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("shape", [(12, 20), (20, 12)])
@pytest.mark.parametrize("adjust", ["match_rms_adamw", "original"])
def test_muon_equals_torchs_to_bf16s_precision(shape, adjust):
    theirs = descend(lambda p: torch.optim.Muon(p, lr=0.02, adjust_lr_fn=adjust), shape)
    assert (descend(muon(adjust_lr=adjust), shape) - theirs).norm() < 3e-2 * theirs.norm()


@pytest.mark.parametrize("per_head", [True, False])
def test_muon_applies_its_polynomial_to_the_singular_values(per_head):
    weight = torch.nn.Parameter(torch.zeros(3, 4, 10))
    weight.grad = gradient = torch.randn(3, 4, 10, generator=torch.Generator().manual_seed(0))
    muon(lr=1.0, per_head=per_head)([weight]).step()
    expected = []
    for matrix in gradient if per_head else [torch.cat(list(gradient), dim=1)]:
        u, s, v = torch.linalg.svd(matrix.double(), full_matrices=False)
        s = s / s.norm()
        for _ in range(5):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        expected += (-0.2 * matrix.shape[1] ** 0.5 * (u * s) @ v).float().split(10, dim=1)
    torch.testing.assert_close(weight.detach(), torch.stack(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("per_head", [True, False])
@pytest.mark.parametrize("device", DEVICES)
def test_muon_moves_a_matrix_in_a_stack_as_it_would_alone(monkeypatch, device, per_head):
    if device == "cpu":
        monkeypatch.setattr(optimizers, "stack_size", lambda _: 2)
    generator = torch.Generator().manual_seed(0)
    shapes = [(6, 10), (10, 6), (3, 4, 10), (3, 10, 4), (1, 4, 10)] * 3
    gradients = [
        (index + 1) * torch.randn(x, generator=generator) for index, x in enumerate(shapes)
    ]
    together, alone = ([torch.zeros(x, device=device) for x in shapes] for _ in range(2))
    for first, second, gradient in zip(together, alone, gradients, strict=True):
        first.grad = second.grad = gradient.to(device)
        muon(lr=1.0, per_head=per_head)([second]).step()
    muon(lr=1.0, per_head=per_head)(together).step()
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("hidden", "match", "message"),
    [
        ([], None, "hidden_matrices names no matrix"),
        (["weight"], "bias", "optimizer.match names no matrix"),
        (["wieght"], None, "wieght, which is not a parameter. Did you mean weight"),
    ],
)
def test_muon_refuses_names_that_give_it_no_matrix(hidden, match, message):
    model = torch.nn.Linear(2, 2)
    model.hidden_matrices = lambda: hidden
    with pytest.raises(UsageError, match=message):
        muon_matrices(MuonConfig(match=match), model)
