"""Dragon against figures from the BDH authors' code (pathwaycom/bdh at 714bc80, fp32, CPU)."""

import math
import pickle

import pytest
import torch

import dragon_exp
from dragon_exp import UsageError
from dragon_exp.cli import main
from dragon_exp.models.dragon.model import Dragon
from dragon_exp.optim.optimizers import AdamW
from dragon_exp.tasks.lm.task import LanguageModeling
from tests.support import Run

SHAPES = {
    "embed.weight": (256, 16),
    "encoder": (2, 16, 32),
    "encoder_v": (2, 16, 32),
    "decoder": (64, 16),
    "lm_head": (16, 256),
}
ROWS = [b"Dragons hatch slowly, then fly.!!", b"Neurons that fire together, wire."]
TOKENS = torch.tensor([list(row) for row in ROWS])
BATCH = {"inputs": TOKENS[:, :-1], "targets": TOKENS[:, 1:]}
FIRST_LOGITS = [0.618321, 0.33106, -0.105129, 0.504472, -0.220786, 0.659803, -0.558885, 0.259064]
LAST_LOGITS = [-0.358543, 0.201045, -0.202396, -0.605837, 0.029766, 0.342037, -0.915013, 0.443282]
GRAD_NORMS = [1.239712, 0.877116, 0.849706, 0.983439, 0.728013]
LOSSES = [5.791261, 5.701469, 5.626855, 5.559282, 5.49475, 5.432372, 5.373985, 5.321922]


def weights():
    def tensor(k, shape):
        i = torch.arange(math.prod(shape), dtype=torch.float64)
        return (0.2 * torch.sin(0.37 * i * i + k)).float().view(shape)

    return {name: tensor(k, shape) for k, (name, shape) in enumerate(SHAPES.items())}


def their_frequencies():
    return torch.tensor([65536 ** (-(j - j % 2) / 32) / math.tau for j in range(32)]).view(
        1, 1, 1, -1
    )


@pytest.mark.parametrize("executor", ["dense", "recurrent", "chunked"])
def test_the_authors_figures(executor):
    model = Dragon(256, n_layer=3, n_embd=16, n_head=2, n_neurons=64, executor=executor)
    model.load_state_dict(weights())
    logits = model(BATCH["inputs"])
    assert logits[0, 0, :8].tolist() == pytest.approx(FIRST_LOGITS, abs=1e-4)
    assert logits[1, 31, :8].tolist() == pytest.approx(LAST_LOGITS, abs=1e-4)
    optimizer, losses = AdamW(model.parameters(), lr=1e-3, weight_decay=0.1), []
    for step in range(8):
        total, count = LanguageModeling().loss(model, BATCH)
        (total / count).backward()
        losses.append((total / count).item())
        if step == 0:
            norms = [model.get_parameter(name).grad.norm().item() for name in SHAPES]
            assert norms == pytest.approx(GRAD_NORMS, abs=1e-4)
        optimizer.step()
        optimizer.zero_grad()
    assert losses == pytest.approx(LOSSES, abs=1e-4)


def from_file(lab, file, *more):
    base = [each for each in lab.overrides() if not each.startswith("model.")]
    return dragon_exp.compose([*base, f"run.init_from={file}", "optimizer.lr=0", *more])


@pytest.mark.parametrize("prefix", ["", "_orig_mod."])
def test_their_state_dict_goes_in_and_comes_out(lab, prefix, capsys):
    theirs = weights() | {"attn.freqs": their_frequencies()}
    torch.save({prefix + name: x for name, x in theirs.items()}, file := lab.folder / "bdh.pt")
    run = Run(dragon_exp.train(from_file(lab, file, "model.n_layer=3")).dir)
    logits = dragon_exp.load(run.path).model(BATCH["inputs"])
    assert logits[1, 31, :8].tolist() == pytest.approx(LAST_LOGITS, abs=1e-4)

    assert main(["export", str(run.path), "--format", "bdh", "--out", str(file), "--force"]) == 0
    assert "n_layer=3, n_embd=16, n_head=2, dropout=0.1, mlp_internal_dim_multiplier=4" in (
        capsys.readouterr().out
    )
    torch.testing.assert_close(torch.load(file, weights_only=True), theirs)


def test_their_state_dict_needs_a_depth(lab):
    torch.save(weights(), file := lab.folder / "bdh.pt")
    with pytest.raises(UsageError, match=r"Give model.n_layer"):
        from_file(lab, file)
    assert from_file(lab, file, "model=dragon_25m").model.n_layer == 6
    with pytest.raises(UsageError, match=r"encoder is \[2, 16, 32\] there and \[4, 256, 8192\]"):
        dragon_exp.train(from_file(lab, file, "model=dragon_25m"))


def test_a_file_with_code_is_not_unpickled(lab):
    class Touch:
        def __reduce__(self):
            return (open, (str(lab.folder / "ran"), "w"))

    torch.save({"encoder": Touch()}, file := lab.folder / "code.pt", pickle_module=pickle)
    with pytest.raises(UsageError, match="only unpickling would open"):
        from_file(lab, file, "model.n_layer=3")
    assert not (lab.folder / "ran").exists()


@pytest.mark.parametrize("change", ["model=gpt_tiny", "model.decay=alibi", "model.n_neurons=40"])
def test_export_refuses_what_their_code_cannot_express(lab, change, capsys):
    run, out = lab.train(change, "trainer.max_steps=1"), lab.folder / "out.pt"
    assert main(["export", str(run.path), "--format", "bdh", "--out", str(out)]) == 2
    assert "cannot express" in capsys.readouterr().err
    assert not out.exists()
