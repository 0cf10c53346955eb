"""The vision student and its loss, against plain loops and worked values."""

import copy
from types import SimpleNamespace

import pytest
import torch

from dragon_exp.hardware.devices import autocast
from dragon_exp.kernels.dropout import row_keys
from dragon_exp.models.build import build_model
from dragon_exp.step.program import TrainingProgram
from dragon_exp.tasks.distill.config import VisionConfig
from dragon_exp.tasks.distill.task import Distillation
from tests.support import DEVICES, needs_gpu

TASK = Distillation(None, SimpleNamespace(teacher=None))


def student(dropout=0.0):
    sizes = {"n_layer": 2, "n_embd": 8, "n_head": 2, "n_neurons": 24, "dropout": dropout}
    return build_model(VisionConfig(image_size=6, patch_size=2, n_features=5, **sizes), None, 0)


def batch(rows=4, device="cpu"):
    torch.manual_seed(0)
    pixels, features = torch.rand(rows, 3, 6, 6), torch.randn(rows, 10, 5)
    return {"pixels": pixels.to(device), "features": features.to(device)}


def norm(x):
    return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt()


def token_by_token(model, image):
    embed, stream = model.embed, [norm(model.embed.class_token)]
    for row in range(3):
        for column in range(3):
            patch = image[:, 2 * row : 2 * row + 2, 2 * column : 2 * column + 2]
            colour = patch.mean((1, 2), keepdim=True)
            contrast = ((patch - colour).square().mean() + 0.03**2).sqrt()
            patch = ((patch - colour) / contrast + (colour - 0.5) / 2).flatten()
            stream.append(norm(embed.weight @ patch + embed.rows[row] + embed.columns[column]))
    for _ in range(2):
        following = []
        for v in stream:
            gated = []
            for encoder, encoder_v in zip(model.encoder, model.encoder_v, strict=True):
                x = (v @ encoder).relu()
                scores = [x @ (other @ encoder).relu() for other in stream]
                a = sum(s * other for s, other in zip(scores, stream, strict=True)) / sum(scores)
                gated.append(x * (norm(a) @ encoder_v).relu())
            following.append(norm(v + norm(torch.cat(gated) @ model.decoder)))
        stream = following
    return torch.stack([model.lm_head(v) for v in stream])


def test_the_student_is_its_equations():
    model, pixels = student().double(), batch(2)["pixels"].double()
    expected = torch.stack([token_by_token(model, image) for image in pixels])
    torch.testing.assert_close(model(pixels), expected)
    assert {name for stage in model.stages() for name in stage.parameters} == {*model.state_dict()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_tokens_whose_scores_sum_to_zero_give_no_nan(device, precision):
    model, data = student().to(device), batch(device=device)
    model.encoder.data[0] = 0  # a silent head, and one with a single neuron that is often silent
    model.encoder.data[1, :, 1:] = 0
    with autocast(torch.device(device), precision):
        loss, _, _ = TASK.loss(model, data)
    loss.backward()
    assert loss.isfinite() and all(p.grad.isfinite().all() for p in model.parameters())
    assert model.encoder.grad[1].any()


def test_a_rows_dropout_depends_on_its_key_alone():
    model, pixels = student(dropout=0.5), batch()["pixels"]
    model.row_keys = row_keys(0, 0, range(4))
    whole = model(pixels)
    model.row_keys = row_keys(0, 0, range(2, 4))
    torch.testing.assert_close(model(pixels[2:]), whole[2:])
    model.row_keys = row_keys(0, 1, range(2, 4))
    assert not torch.allclose(model(pixels[2:]), whole[2:], atol=1e-3)
    assert model.eval()(pixels).equal(student()(pixels))


@pytest.mark.parametrize("pixels", [torch.rand(1, 3, 8, 8), torch.zeros(1, 3, 6, 6).byte()])
def test_other_input_is_refused(pixels):
    with pytest.raises(ValueError, match=r"floats from 0 to 1 as \[rows, 3, 6, 6\]"):
        student()(pixels)


def test_the_loss_and_the_baselines_have_their_worked_values():
    # Normed, these are ±1 patterns: two agree (error 0), are opposite (4) or are orthogonal (2).
    a, b = torch.tensor([1.0, 1, -1, -1]), torch.tensor([1.0, -1, 1, -1])
    first, both = torch.tensor([1.0, 0, 0, 0]), torch.tensor([3.0, 4, 0, 0])
    wanted = torch.stack([torch.stack([first, a, b]), torch.stack([both, a, a])])
    outputs = torch.stack([torch.stack([both, 5 * a + 7, -b]), torch.stack([-both, b, a])])
    mean = torch.stack([first, a, b]).repeat(2, 1, 1)
    loss, count, metrics = TASK.score(outputs, {"features": wanted, "mean": mean})
    halfway = 2 * (2 - 2**0.5)  # a + b is at 45° to each
    assert (float(loss), count) == (pytest.approx(5.4, rel=1e-4), 2)
    assert {name: float(x) for name, x in metrics.items()} == pytest.approx(
        {
            "patch_mse": (0 + 4) / 2 + (2 + 0) / 2,
            "class_error": (1 - 0.6) + 2,
            "mean/patch_mse": halfway,
            "mean/class_error": 0 + (1 - 0.6),
            "mean/loss": halfway + 0.4,
            "position_mean/patch_mse": 0 + (0 + 2) / 2,
        },
        rel=1e-4,
    )


@needs_gpu
def test_a_captured_step_on_a_gpu_gives_the_cpus_losses():
    def loss(model, data):
        return TASK.loss(model, data)[0]

    plain = student(dropout=0.1)
    model, data = copy.deepcopy(plain).cuda(), batch(device="cuda")
    plain.row_keys = row_keys(0, 0, range(4))
    model.row_keys = plain.row_keys.cuda()
    optimizer = torch.optim.SGD(plain.parameters(), lr=1e-4)
    program = TrainingProgram(model, torch.optim.SGD(model.parameters(), lr=1e-4), loss, data)
    for _ in range(4):
        optimizer.zero_grad()
        (expected := loss(plain, batch())).backward()
        optimizer.step()
        assert program.replay_and_wait() == pytest.approx(expected.item(), rel=1e-4)
