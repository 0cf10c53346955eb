"""A run's folder: its name, its files and its one writer."""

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
from dragon_exp.errors import UsageError
from dragon_exp.runs import slurm
from dragon_exp.runs.files import read_json, write_json, write_text

RUN_FORMAT = 1
NFS_SECONDS = 70  # by default, NFS remembers for up to a minute that a file was missing
# A folder of runs has one of these.
STATE_FILES = {"sweep": "sweep.json", "bundle": "bundle.json"}


def check_format(what: object, found: Any, known: int) -> None:
    if not isinstance(found, int) or found > known:
        raise UsageError(
            f"{what} has format version {found}, and this dragon_exp reads up to {known}. "
            "Upgrade dragon_exp."
        )


def agent_run() -> tuple[str, str] | None:
    """The ids of the W&B sweep and of its run, if `wandb agent` started this process."""
    sweep, run = os.environ.get("WANDB_SWEEP_ID"), os.environ.get("WANDB_RUN_ID")
    return (sweep, run) if sweep and run else None


def run_name(run: RunConfig) -> str:
    """The given name; under SLURM one that a requeued job finds again; otherwise a new one."""
    if run.name is not None:
        return run.name
    if run.dir is not None:
        return user_path(run.dir).resolve().name
    if ids := agent_run():
        return "wandb-{}/{}".format(*ids)
    if _is_named_by_slurm(run):
        return next(slurm.open_folders(run, {})).name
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
        """`of`, for a command that will write. `settings` tell a SLURM job's commands apart."""
        if _is_named_by_slurm(run):
            with slurm.claimed_folder(run, settings) as path:
                yield cls(path.resolve())
        else:
            yield cls.of(run)

    def read_state(self, kind: str, version: int) -> dict[str, Any]:
        """What a sweep or a bundle has recorded here; nothing, if it is new."""
        self.check_holds_no("run", *(STATE_FILES.keys() - {kind}))
        file = self.path / STATE_FILES[kind]
        if not file.is_file():
            return {}
        try:
            state: dict[str, Any] = read_json(file)
            found = state[f"{kind}_format"]
        except (ValueError, KeyError, TypeError):
            raise UsageError(
                f"{file} is damaged, or not from dragon_exp. Choose another run.dir."
            ) from None
        check_format(file, found, version)
        return state

    def write_state(self, kind: str, version: int, state: dict[str, Any]) -> None:
        write_json(self.path / STATE_FILES[kind], {f"{kind}_format": version, **state})

    def holds_run(self) -> bool:
        return self.spec_file.is_file() and self.config_file.is_file()

    def check_usable(self, task_files: Sequence[str] = ()) -> None:
        """Refuse a place where a run would overwrite files that are not a run's."""
        if self.spec_file.is_file():
            self.spec()
            return
        self.check_holds_no(*STATE_FILES)
        ours = (self.config_file, self.summary_file, self.metrics_file, self.checkpoints)
        for path in (*ours, self.samples_file, self.log_file, *map(self.path.joinpath, task_files)):
            if path.exists():
                raise UsageError(f"{path} is not from a run of dragon_exp. Choose another run.dir.")

    def check_holds_no(self, *kinds: str) -> None:
        for kind in kinds:
            if (self.spec_file if kind == "run" else self.path / STATE_FILES[kind]).is_file():
                raise UsageError(f"{self.path} holds a {kind}. Choose another run.dir or run.name.")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Create the folder and hold it. The system releases the lock if the process dies."""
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
        try:
            return parse(unescaped(raw))
        except UsageError as error:
            raise UsageError(f"Cannot read {self.config_file}: {error}") from None

    def spec(self) -> dict[str, Any]:
        try:
            spec: dict[str, Any] = read_json(self.spec_file)
            version = spec["run_format"]
        except (ValueError, KeyError, TypeError):
            raise UsageError(
                f"{self.spec_file} is damaged, or not from dragon_exp. Choose another run.dir."
            ) from None
        check_format(self.path, version, RUN_FORMAT)
        return spec

    def write_config(self, config: Config, spec: dict[str, Any]) -> None:
        write_json(self.spec_file, {"run_format": RUN_FORMAT, **spec})
        write_text(self.config_file, to_yaml(config))

    def summary(self) -> dict[str, Any]:
        try:
            return dict(read_json(self.summary_file))
        except (OSError, ValueError):
            return {}

    def update_summary(self, **changes: Any) -> None:
        write_json(self.summary_file, self.summary() | changes)


def to_yaml(config: Config) -> str:
    """The config as Hydra reads it back."""
    return OmegaConf.to_yaml(escaped(to_dict(config)))
