"""`callbacks=neurons` in one process. tests/parallel/test_blocks_and_neurons.py has the layouts."""

import pytest
import torch
import torch.nn.functional as F

import dragon_exp
from dragon_exp import UsageError
from dragon_exp.data.build import build_dataset
from dragon_exp.launch.check_config import check_config
from dragon_exp.tasks.lm import neurons
from tests.support import needs_gpu
from tests.training.loggers.test_wandb import records

NEURONS = "callbacks=neurons"
QUIET = ["callbacks.neurons.every=4", "trainer.val_every=0"]


def figures(row):
    return {key: value for key, value in row.items() if key.startswith("neurons/")}


def written_out(weights, tokens, states, position):
    """Each layer's figures and state, a token at a time. `states` are ρ [B, H, n, D]."""
    v, found, after = F.layer_norm(weights["embed.weight"][tokens], [16]), {}, []
    for depth, rho in enumerate(states):
        x, reads = torch.einsum("btd,hdn->bthn", v, weights["encoder"]).relu(), []
        for t in range(tokens.shape[1]):
            turn = torch.polar(torch.ones(16), (position + t) * 65536 ** -(torch.arange(16) / 16))
            q = torch.view_as_complex(x[:, t].unflatten(-1, (16, 2)).contiguous()) * turn
            q = torch.view_as_real(q).flatten(-2)
            reads.append(F.layer_norm(torch.einsum("bhn,bhnd->bhd", q, rho), [16]))
            rho = rho + torch.einsum("bhn,bd->bhnd", q, v[:, t])
        g = x * torch.einsum("bthd,hdn->bthn", torch.stack(reads, 1), weights["encoder_v"]).relu()
        v = F.layer_norm(v + F.layer_norm(g.flatten(2) @ weights["decoder"], [16]), [16])
        after.append(rho)
        found |= {
            f"neurons/active/{depth}": x.count_nonzero().item() / x.numel(),
            f"neurons/gated/{depth}": g.count_nonzero().item() / g.numel(),
            f"neurons/dead/{depth}": (x.amax((0, 1)) == 0).sum().item() / 64,
            f"neurons/state_norm/{depth}": rho.norm().item() / len(tokens) ** 0.5,
        }
    for name in ("active", "gated", "dead", "state_norm"):
        found[f"neurons/{name}"] = sum(found[f"neurons/{name}/{i}"] for i in range(4)) / 4
    return found, after


def batch(lab, more, step):
    dataset = build_dataset(check_config(dragon_exp.compose(lab.overrides(*more))), None)
    return dataset.batch(step, range(8))["inputs"]


def test_the_figures_are_those_of_the_next_batch_however_it_is_cut(lab, monkeypatch):
    monkeypatch.setattr(neurons, "PIECE", 2)
    monkeypatch.setattr(neurons, "ELEMENTS", 3 * 64 * 64)  # three rows a pass
    more = [
        *QUIET,
        "data.seq_len=3",
        "data.val_max_tokens=8",
        "optimizer.lr=0.1",
        "trainer.max_steps=10",
    ]
    run = lab.train(*more)
    assert list(run.series("neurons/active")) == [0, 4, 8, 10]
    expected, _ = written_out(run.tensors(), batch(lab, more, 10), torch.zeros(4, 8, 2, 32, 16), 0)
    assert figures(run.rows[-1]) == pytest.approx(expected, rel=1e-3)
    assert expected["neurons/dead"] > 0


def test_a_streamed_run_is_read_from_its_carried_state(lab):
    # The layers never move, so the state that they carried can be worked out afterwards.
    more = [NEURONS, "task=lm_stream", "freeze=all_but_head", "model.dropout=0"]
    run = lab.train(*more, "trainer.max_steps=2")
    states = torch.zeros(4, 8, 2, 32, 16)
    for step, row in enumerate(run.rows):
        expected, states = written_out(run.tensors(), batch(lab, more, step), states, 16 * step)
        assert figures(row) == pytest.approx(expected, rel=1e-3)


def test_it_leaves_the_result_alone_and_wandb_gets_histograms(lab, shared_lab):
    run = lab.train("callbacks.neurons.every=6", "logger=wandb")
    reference = shared_lab.reference()
    others = [{k: v for k, v in row.items() if k not in figures(row)} for row in run.results]
    assert others == reference.results
    assert all(x.equal(reference.tensors()[name]) for name, x in run.tensors().items())
    [segment] = (run.path / "wandb").glob("offline-run-*")
    rows = [record["item"] for record in records(segment, "history")]
    shown = [row for row in rows if "neurons/firing_rates/3.values" in row]
    assert [row["step"] for row in shown] == [0, 6, 12]
    counts = torch.tensor(shown[-1]["neurons/firing_rates/3.values"])
    assert counts.sum() == sum(shown[-1]["neurons/state_norms/3.values"]) == 64
    mean = (counts * torch.linspace(0.01, 0.99, 50)).sum() / 64
    assert mean == pytest.approx(run.rows[-1]["neurons/active/3"], abs=0.01)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model=gpt_tiny"], "reads Dragon's neurons"),
        (["task=custom", "task._target_=tests.own_code.Regression"], "task=lm or lm_stream"),
        (["callbacks.neurons.every=15"], r"multiple of trainer.log_every \(10\)"),
        (["callbacks.again.name=neurons"], "Keep one"),
    ],
)
def test_what_it_cannot_report_is_refused(overrides, message):
    with pytest.raises(UsageError, match=message):
        dragon_exp.compose([NEURONS, *overrides])


@needs_gpu
@pytest.mark.parametrize("task", ["task=lm", "task=lm_stream"])
def test_beside_a_captured_step_it_gives_the_cpus_figures(lab, shared_lab, task):
    run = lab.train(task, *QUIET, "trainer.accelerator=cuda", "trainer.precision=fp32")
    assert run.read("spec.json")["kernel"]["capture"] == "cuda_graph"
    for ours, theirs in zip(run.rows, shared_lab.reference(task, *QUIET).rows, strict=True):
        assert figures(ours) == pytest.approx(figures(theirs), rel=1e-2)
