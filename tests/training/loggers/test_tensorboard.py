import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from dragon_exp import RunError
from tests.own_code import fault
from tests.training.loggers.own_logging import own

BOARD = ["logger=tensorboard", "model.n_layer=1", "checkpoint.every=4", own("Writer")]


def steps(run, tag):
    """What TensorBoard's server would show."""
    events = plugin_event_accumulator.EventAccumulator(str(run.path / "tensorboard")).Reload()
    return [event.step for event in events.Tensors(tag)]


def test_what_a_callback_wrote_outlives_a_stop_a_failure_and_a_kill(lab):
    sparse = [*BOARD, "trainer.log_every=3"]
    first = lab.train(*sparse, "trainer.stop_at=2")
    written = {file: file.read_bytes() for file in first.path.glob("tensorboard/events.*")}
    with pytest.raises(RunError):
        lab.train(*sparse, *fault("raise", 8))
    with pytest.raises(RunError):
        lab.train(*sparse, "parallel=ddp", "parallel.devices=1", *fault("SIGKILL", 11))
    run = lab.train(*sparse)
    assert written and all(file.read_bytes() == data for file, data in written.items())
    seconds = [file.name.split(".")[3] for file in run.path.glob("tensorboard/events.*")]
    assert len(set(seconds)) == 4  # one for each launch, or TensorBoard may mix up their order
    for tag in ("direct", "now", "narrow"):
        assert steps(run, tag) == list(range(1, 13)), tag
    assert steps(run, "train/loss") == list(run.series("train/loss"))
    assert steps(run, "val/loss") == [0, 4, 8, 12]


def test_steps_that_tensorboard_lacks_are_filled_in(lab):
    lab.train(*BOARD, "trainer.stop_at=2")
    lab.train("model.n_layer=1", "trainer.stop_at=5")
    run = lab.train(*BOARD, "trainer.stop_at=8")
    (run.path / "tensorboard" / "logged.json").unlink()  # as an older version leaves it
    lab.train(*BOARD)
    events = event_accumulator.EventAccumulator(str(run.path / "tensorboard")).Reload()
    losses = [(event.step, event.value) for event in events.Scalars("train/loss")]
    assert losses == [(s, pytest.approx(x)) for s, x in run.series("train/loss").items()]
