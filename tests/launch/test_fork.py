"""run.fork_from, against the parent's own curve and against runs that never forked."""

import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dragon_exp
from dragon_exp import UsageError
from dragon_exp.cli import main
from dragon_exp.data.source_keys import Source
from tests.support import FREEZING, Run, assert_identical, assert_same_result

SAVING = ("model.n_layer=2", "checkpoint.every=3", "checkpoint.keep_last=9")
FLAT = (*SAVING, "schedule=constant")


def at(run, step):
    return run.path / "checkpoints" / f"step-{step:08d}"


def fork(lab, checkpoint, *more, name="fork"):
    """Only the fork's own overrides are given."""
    where = [f"run.fork_from={checkpoint}", f"run.root={lab.folder}", f"run.name={name}"]
    return Run(dragon_exp.train(dragon_exp.compose([*where, *more])).dir)


def files(run):
    found = (path for path in run.path.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in found}


def mixture(lab, *more):
    paths = [f"data.sources.a.path={lab.text}", f"data.sources.b.path={lab.pairs}"]
    return (*SAVING, "data.path=null", *paths, "data.sources.a.weight_from={2:3}", *more)


@pytest.mark.parametrize(
    "kind", [pytest.param("muon", marks=pytest.mark.slow), "averaged", "streamed", "mixture"]
)
def test_with_nothing_changed_a_fork_has_its_parents_curve(lab, shared_lab, kind):
    keys = {
        "muon": (*SAVING, "optimizer=muon", *FREEZING, "checkpoint.format=sharded"),
        "averaged": (*SAVING, "callbacks=swa", "callbacks.swa.start=4"),
        "streamed": (*SAVING, "task=lm_stream", "task.stretch=4", f"data.path={lab.text}"),
        "mixture": mixture(lab),
    }[kind]
    parent = shared_lab.reference(*keys)
    before = files(parent)
    child = fork(lab, at(parent, 6))
    assert_identical(child, parent)
    assert files(parent) == before
    assert child.read("spec.json")["fork"] == {
        "checkpoint": str(at(parent, 6)),
        "step": 6,
        "run": str(parent.path),
        "id": parent.read("spec.json")["id"],
    }
    assert child.read("spec.json")["id"] != parent.read("spec.json")["id"]


def test_a_fork_continues_after_its_parent_has_moved_on_or_gone(lab):
    changes = ("schedule=cooldown", "schedule.warmup_steps=2", "freeze=embeddings")
    parent = lab.train(*FLAT, "trainer.stop_at=6", name="parent")
    fork(lab, parent.path, *changes, "trainer.stop_at=7")
    lab.train(*FLAT, name="parent")
    fork(lab, parent.path / "checkpoints" / "last", *changes, "trainer.stop_at=9")
    shutil.rmtree(parent.path)
    child = fork(lab, parent.path, *changes)
    whole = lab.train(*SAVING, *changes[:2], "schedule.start=6", "groups.embed.freeze_from=6")
    assert child.series("train/loss") == whole.series("train/loss")
    rates = [1e-2 * (12 - step) / 6 for step in range(6, 13)]
    assert list(child.series("train/lr").values())[5:] == pytest.approx(rates)
    assert not any(name.startswith("embed") for name in child.tensors("optimizer"))


@pytest.mark.slow
def test_a_fork_runs_on_another_layout_from_the_parents_whole_command(lab, shared_lab):
    parent = shared_lab.reference(*FLAT)
    child = lab.train(*FLAT, f"run.fork_from={at(parent, 9)}", "parallel=fsdp")
    assert_same_result(child, parent)


def test_new_weights_and_sources_start_at_the_fork(lab, shared_lab):
    parent, new = shared_lab.reference(*mixture(lab)), f"data.sources.aa.path={lab.text}"
    changes = (new, "data.sources.a.weight=1", "data.sources.b.weight=0")
    fork(lab, at(parent, 6), *changes, "trainer.stop_at=8")
    child = fork(lab, at(parent, 6), *changes)
    weights = (
        "a.weight_from={2:3,6:1}",
        "b.weight_from={6:0}",
        "aa.weight=0",
        "aa.weight_from={6:1}",
    )
    whole = lab.train(*mixture(lab, new, *(f"data.sources.{each}" for each in weights)))
    assert child.series("train/loss") == whole.series("train/loss")
    assert child.series("train/loss")[7] != parent.series("train/loss")[7]
    with pytest.raises(UsageError, match=r"data\.sources\.b\.weight=0"):
        fork(lab, at(parent, 6), "~data.sources.b", name="without")


WEIGHTS = st.sampled_from([0.0, 1.0, 2.0])
SOURCES = st.builds(Source, WEIGHTS, st.dictionaries(st.integers(1, 6), WEIGHTS))


@given(SOURCES, SOURCES, st.integers(0, 6))
def test_a_source_has_its_parents_weights_up_to_the_fork(parent, own, step):
    expected = [(parent if each < step else own).weight_at(each) for each in range(8)]
    own.add_history(step, parent)
    assert [own.weight_at(each) for each in range(8)] == expected
    unchanged = Source(parent.weight, dict(parent.weight_from))
    unchanged.drop_history(step)
    unchanged.add_history(step, parent)
    assert unchanged == parent


@pytest.mark.slow
def test_a_longer_fork_stretches_the_schedule_and_averages_anew(lab):
    keys = (*FLAT, "callbacks=swa")
    parent = lab.train(*keys, "trainer.max_steps=6", name="parent")
    child = fork(lab, parent.path, "trainer.max_steps=12")
    whole = lab.train(*keys)
    assert all(x.equal(whole.tensors()[name]) for name, x in child.tensors().items())


@pytest.mark.slow
def test_a_fork_trains_on_where_its_parent_stopped_early_and_has_its_own_best(lab):
    stopping = ("callbacks=early_stopping", "callbacks.early_stopping.min_delta=9")
    parent = lab.train(*FLAT, *stopping, "callbacks.early_stopping.patience=1", name="parent")
    assert parent.summary["step"] == 4
    copy = shutil.copytree(at(parent, 4), lab.folder / "copied")
    child = fork(lab, parent.path, "callbacks=none", "optimizer.lr=3", "trainer.max_steps=6")
    assert child.summary["best"]["val/loss"] > parent.summary["best"]["val/loss"]
    assert (child.path / "checkpoints" / "best").resolve() == at(child, 6)
    orphan = fork(lab, copy, "callbacks=none", "trainer.max_steps=6", name="orphan")
    assert [row["step"] for row in orphan.rows] == [5, 6]


def test_the_cool_down_sweep_forks_one_trunk(lab, shared_lab):
    trunk, out = shared_lab.reference(*FLAT), lab.folder / "sweep"
    words = ["-m", "-cn", "cooldowns", f"run.fork_from={trunk.path}", f"run.dir={out}"]
    words += ["trainer.max_steps=14,16", "schedule.warmup_steps=2"]
    assert main(words) == 0
    for steps in (14, 16):
        rates = Run(out / f"max_steps={steps}").series("train/lr")
        assert [rates[12], rates[(12 + steps) // 2], rates[steps]] == pytest.approx([1e-2, 5e-3, 0])
    assert main(words) == 0
    assert len(list(out.glob("*/spec.json"))) == 2

    def lines(*places):
        """The points of each run's training loss against steps."""
        assert main(["compare", *map(str, places), "--html", str(out / "page.html")]) == 0
        pattern = r'id="curve[-\d]*train-loss-0-\d+">\s*<path d="([^"]*)"'
        paths = re.findall(pattern, (out / "page.html").read_text())
        return [re.findall(r"[ML] (\S+ \S+)", path) for path in paths]

    *branches, stem = sorted(lines(trunk.path, out), key=len)
    assert [branch[0] for branch in branches] == [stem[-1]] * 2
    assert sorted(map(len, lines(out))) == [14, 16]


@pytest.mark.slow
def test_a_config_file_may_name_the_parent(lab, shared_lab, capsys):
    parent, file = shared_lab.reference(*FLAT), lab.folder / "mine.yaml"
    for defaults in ("", "defaults: [config, _self_]\n"):
        file.write_text(f"{defaults}run: {{fork_from: {at(parent, 6)}}}\noptimizer: {{lr: 0.5}}\n")
        assert main(["-cn", str(file), "--cfg", "job"]) == 0
        out = capsys.readouterr().out
        assert "lr: 0.5" in out and "n_neurons: 64" in out and "clip_norm: 0.1" in out
    assert dragon_exp.compose([]).trainer.log_every == 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.n_layer=3", r"cannot change model\.n_layer: 2 -> 3"),
        ("data.batch_size=4", r"data\.batch_size: 8 -> 4"),
        ("optimizer=muon", r"optimizer\.name"),
        ("trainer.max_steps=6", "the fork starts at step 6"),
        ("trainer.stop_at=3", "the fork starts at step 6"),
        ("data.path={text}", "trained on other data"),
        ("run.init_from=x", "both set"),
        ("run.dir={parent}", "own folder"),
        ("run.fork_from=nowhere", r"run\.fork_from: nowhere does not exist"),
    ],
)
def test_what_a_fork_cannot_keep_is_refused(lab, shared_lab, change, message):
    parent = shared_lab.reference(*FLAT)
    with pytest.raises(UsageError, match=message):
        fork(lab, at(parent, 6), change.format(text=lab.text, parent=parent.path))
    assert not (lab.folder / "fork").exists()


@pytest.mark.slow
def test_a_fork_needs_a_checkpoint_and_trust_in_its_code(lab, command):
    own = ("optimizer=custom", "optimizer._target_=torch.optim.AdamW", "trainer.max_steps=1")
    parent = lab.train(*SAVING, *own, name="parent")
    with pytest.raises(UsageError, match="--trust-code"):
        fork(lab, parent.path)
    command("export", parent.path, "--out", lab.folder / "model.safetensors")
    with pytest.raises(UsageError, match="no optimizer state"):
        fork(lab, lab.folder / "model.safetensors")
