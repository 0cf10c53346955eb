"""Kill runs with SIGKILL at seeded random moments, and check that each resumes bit for bit.

    python -m tests.kill_and_resume [TRIALS]

The tests run a few of the trials; this runs 50.
"""

import contextlib
import io
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

import dragon_exp
from dragon_exp.launch.local_ranks import start_fork_server
from dragon_exp.runs.folder import RunFolder
from tests.support import FREEZING, Lab, assert_identical, wait_until, write_corpora

PARALLEL = ["fsdp", "ddp", "gpipe", "tensor"]


def _train(overrides):
    os.setsid()
    sys.stdout = io.StringIO()
    with contextlib.suppress(dragon_exp.RunError):
        dragon_exp.train(dragon_exp.compose(overrides))


def kill_and_resume(lab, trial):
    """Returns what was killed, and whether a checkpoint was being written."""
    rng, name = random.Random(trial), f"trial-{trial}"
    layout = PARALLEL[trial // 8 % 4] if trial & 1 else "single"
    overrides = [
        *FREEZING,
        f"parallel={layout}",
        f"checkpoint.format={'sharded' if trial & 2 else 'full'}",
        f"checkpoint.async_write={bool(trial & 4)}",
        "checkpoint.every=1",
        "checkpoint.keep_last=1",
        "trainer.max_steps=24",
    ]
    folder, after = RunFolder(lab.folder / name), rng.randrange(18)
    process = start_fork_server().Process(
        target=_train, args=(lab.overrides(*overrides, name=name),)
    )
    process.start()
    metrics = folder.metrics_file
    wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") > after)
    family = psutil.Process(process.pid).children(recursive=True)
    ranks = [each for each in family if each.ppid() != process.pid]
    victim = rng.choice(["everything", "the launcher", "one rank"]) if ranks else "everything"
    time.sleep(rng.uniform(0, 0.04))
    if victim == "everything":
        os.killpg(process.pid, signal.SIGKILL)
    else:
        os.kill(rng.choice(ranks).pid if victim == "one rank" else process.pid, signal.SIGKILL)
    process.join()
    psutil.wait_procs(ranks, timeout=1)
    assert folder.summary()["status"] != "finished"
    in_save = any(folder.checkpoints.glob(".step-*"))
    assert_identical(lab.train(*overrides, name=name), lab.reference(*overrides))
    return f"{'one process' if layout == 'single' else victim}{', in a save' * in_save}"


def main(trials):
    with tempfile.TemporaryDirectory() as name:
        write_corpora(Path(name))
        lab, seen = Lab(Path(name), Path(name)), Counter()
        for trial in range(trials):
            with contextlib.redirect_stdout(io.StringIO()):
                outcome = kill_and_resume(lab, trial)
            seen[outcome] += 1
            print(f"trial {trial}: killed {outcome}; resumed exactly", flush=True)
    print(f"{trials} of {trials} resumed exactly: {dict(seen)}")


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 50)
