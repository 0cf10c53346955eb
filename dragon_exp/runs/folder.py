"""A run's folder: its name, its files, and the lock that allows one writer at a time."""

import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from dragon_exp.config.compose import escaped, unescaped
from dragon_exp.config.parse import parse, to_dict
from dragon_exp.config.paths import user_path
from dragon_exp.config.schema import Config
from dragon_exp.config.sections import RunConfig
from dragon_exp.config.yaml_files import read_yaml
from dragon_exp.errors import UsageError, errors_prefixed
from dragon_exp.runs import slurm
from dragon_exp.runs.files import read_json, write_json, write_text

RUN_FORMAT = 1
NFS_SECONDS = 70  # by default, NFS remembers for up to a minute that a file was missing
# The file that marks a folder as a sweep's or a bundle's.
STATE_FILES = {"sweep": "sweep.json", "bundle": "bundle.json"}


def check_format(what: object, found: Any, known: int) -> None:
    if not isinstance(found, int) or found > known:
        raise UsageError(
            f"{what} has format version {found}, and this dragon_exp reads up to {known}. "
            "Upgrade dragon_exp."
        )


def _read_versioned(file: Path, version_key: str, known: int, what: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = read_json(file)
        version = content[version_key]
    except (ValueError, KeyError, TypeError):
        raise UsageError(
            f"{file} is damaged, or not from dragon_exp. Choose another run.dir."
        ) from None
    check_format(what, version, known)
    return content


def agent_run() -> tuple[str, str] | None:
    """The ids of the W&B sweep and of its run, if `wandb agent` started this process."""
    sweep, run = os.environ.get("WANDB_SWEEP_ID"), os.environ.get("WANDB_RUN_ID")
    return (sweep, run) if sweep and run else None


def run_name(run: RunConfig) -> str:
    """The given name, or else a new one. Under SLURM, a requeued job gets the same name again."""
    if run.name is not None:
        return run.name
    if run.dir is not None:
        return user_path(run.dir).resolve().name
    if ids := agent_run():
        return "wandb-{}/{}".format(*ids)
    if _is_named_by_slurm(run):
        return next(slurm.available_folders(run, {})).name
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def _is_named_by_slurm(run: RunConfig) -> bool:
    is_unnamed = run.name is None and run.dir is None and not agent_run()
    return is_unnamed and bool(os.environ.get("SLURM_JOB_ID"))


def wait_for_file(path: Path) -> bool:
    """Wait for a file that another node has made."""
    deadline = time.monotonic() + NFS_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        for parent in reversed(path.parents):  # opening a folder makes NFS ask its server again
            with suppress(OSError):
                os.scandir(parent).close()
        time.sleep(0.2)
    return True


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.yaml"
        self.spec_file = path / "spec.json"
        self.summary_file = path / "summary.json"
        self.metrics_file = path / "metrics.jsonl"
        self.samples_file = path / "samples.jsonl"
        self.log_file = path / "train.log"
        self.checkpoints = path / "checkpoints"

    @classmethod
    def of(cls, run: RunConfig) -> "RunFolder":
        path = Path(run.dir) if run.dir is not None else Path(run.root, run_name(run))
        return cls(user_path(path).resolve())

    @classmethod
    @contextmanager
    def claimed(cls, run: RunConfig, settings: Mapping[str, Any]) -> Iterator["RunFolder"]:
        """Like `of`, but under SLURM it also reserves the folder for a command with `settings`."""
        if _is_named_by_slurm(run):
            with slurm.claimed_folder(run, settings) as path:
                yield cls(path.resolve())
        else:
            yield cls.of(run)

    def read_state(self, kind: str, version: int) -> dict[str, Any]:
        """The content of sweep.json or bundle.json. Empty if the folder is new."""
        self.check_holds_no("run", *(STATE_FILES.keys() - {kind}))
        file = self.path / STATE_FILES[kind]
        return _read_versioned(file, f"{kind}_format", version, file) if file.is_file() else {}

    def write_state(self, kind: str, version: int, state: dict[str, Any]) -> None:
        write_json(self.path / STATE_FILES[kind], {f"{kind}_format": version, **state})

    def holds_run(self) -> bool:
        return self.spec_file.is_file() and self.config_file.is_file()

    def check_usable(self, task_files: Sequence[str] = ()) -> None:
        """Refuse the folder if a run would overwrite files there that no run wrote."""
        appended = [self.metrics_file, self.samples_file, self.log_file]
        appended += map(self.path.joinpath, task_files)
        if link := next(filter(Path.is_symlink, appended), None):  # the run may be someone else's
            raise UsageError(f"{link} is a link, which a run would write through. Make it a file.")
        if self.spec_file.is_file():
            self.spec()
            return
        self.check_holds_no(*STATE_FILES)
        for path in (self.config_file, self.summary_file, self.checkpoints, *appended):
            if path.exists():
                raise UsageError(f"{path} is not from a run of dragon_exp. Choose another run.dir.")

    def check_holds_no(self, *kinds: str) -> None:
        for kind in kinds:
            if (self.spec_file if kind == "run" else self.path / STATE_FILES[kind]).is_file():
                raise UsageError(f"{self.path} holds a {kind}. Choose another run.dir or run.name.")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Create the folder and lock it. The system releases the lock if the process dies."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UsageError(
                f"Another process is writing {self.path}. Wait for it, or choose another run.name."
            ) from None
        except OSError as error:
            raise UsageError(
                f"Cannot write {self.path}: {error.strerror}. Choose another run.dir or run.root."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def config(self) -> Config:
        if not (raw := read_yaml(self.config_file)):
            raise UsageError(f"{self.config_file} is empty. Restore it, or choose another run.dir.")
        with errors_prefixed(f"Cannot read {self.config_file}"):
            return parse(unescaped(raw))

    def spec(self) -> dict[str, Any]:
        return _read_versioned(self.spec_file, "run_format", RUN_FORMAT, self.path)

    def write_config(self, config: Config, spec: dict[str, Any]) -> None:
        write_json(self.spec_file, {"run_format": RUN_FORMAT, **spec})
        write_text(self.config_file, to_yaml(config))

    def summary(self) -> dict[str, Any]:
        try:
            return dict(read_json(self.summary_file))
        except (OSError, ValueError, TypeError):  # TypeError is JSON that is no object
            return {}

    def update_summary(self, **changes: Any) -> None:
        write_json(self.summary_file, self.summary() | changes)


def to_yaml(config: Config) -> str:
    """The config as Hydra reads it back."""
    return OmegaConf.to_yaml(escaped(to_dict(config)))
