"""Folders for the unnamed runs of a SLURM job: `slurm-ID`, `slurm-ID-2`, and so on.

A requeued job gives its commands again, and each must find its own folder. So a command leaves a
claim in its folder: a file that is named for the job's attempt and holds a hash of each setting.
"""

import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dragon_exp.config.paths import user_path
from dragon_exp.config.sections import RunConfig
from dragon_exp.errors import UsageError
from dragon_exp.runs.files import read_json, write_json


def available_folders(run: RunConfig, settings: Mapping[str, Any]) -> Iterator[Path]:
    """The folders that a command may take: those to continue, in order, and then new ones."""
    first, ours = f"slurm-{os.environ['SLURM_JOB_ID']}", _hashes(run, settings)
    for number in itertools.count(1):
        path = user_path(run.root) / (first if number == 1 else f"{first}-{number}")
        claims = []
        with suppress(OSError):  # writing there will fail too, and say why
            claims = list(path.glob(".slurm-*.json"))
        is_free = _claim_file(path) not in claims or _may_continue(run, path)
        if is_free and all(_matches(claim, ours) for claim in claims):
            yield path


@contextmanager
def claimed_folder(run: RunConfig, settings: Mapping[str, Any]) -> Iterator[Path]:
    """Claim the first available folder, and release it if the command is refused."""
    for path in available_folders(run, settings):
        claim, is_new = _claim_file(path), True
        try:
            path.mkdir(parents=True, exist_ok=True)
            try:
                claim.touch(exist_ok=False)  # atomic, so commands may start side by side
            except FileExistsError:
                if not _may_continue(run, path):
                    continue
                is_new = False
            write_json(claim, _hashes(run, settings))
        except OSError as error:
            raise UsageError(
                f"Cannot write {path}: {error.strerror}. Choose another run.dir or run.root."
            ) from None
        try:
            yield path
        except UsageError:
            if is_new:
                with suppress(OSError):
                    claim.unlink()
                    path.rmdir()
            raise
        return


def _claim_file(path: Path) -> Path:
    """This attempt's claim. A requeue, or a restart by torchrun, begins a new attempt."""
    counts = (os.environ.get(f"{name}_RESTART_COUNT", "0") for name in ("SLURM", "TORCHELASTIC"))
    return path / f".slurm-{'-'.join(counts)}.json"


def _may_continue(run: RunConfig, path: Path) -> bool:
    """Whether a command may continue a run that this same attempt has already claimed."""
    try:
        reason = read_json(path / "summary.json").get("stop_reason")
    except (OSError, ValueError):
        return False
    return run.mode == "resume" or reason in ("SIGTERM", "SIGUSR1", "SIGUSR2")


def _hashes(run: RunConfig, settings: Mapping[str, Any]) -> dict[str, str]:
    items = {**settings, "run.init_from": run.init_from}.items()
    return {key: hashlib.sha256(repr(value).encode()).hexdigest()[:12] for key, value in items}


def _matches(claim: Path, ours: Mapping[str, str]) -> bool:
    """Compare only the keys that both have: an upgrade between two attempts may add keys."""
    try:
        return all(ours.get(key, value) == value for key, value in read_json(claim).items())
    except (OSError, ValueError):  # another command is writing it
        return False
