"""Save checkpoints when they are due, and restore a run from one."""

import copy
import math
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from dragon_exp.checkpoint.extra_state import pack, unpack
from dragon_exp.checkpoint.frozen import frozen_names, write_frozen
from dragon_exp.checkpoint.snapshot import HasRankState, load_optimizer, take_snapshot
from dragon_exp.checkpoint.tensors import Reader, write_full, write_sharded
from dragon_exp.config.parse import to_dict
from dragon_exp.errors import RunError
from dragon_exp.runs import checkpoints
from dragon_exp.runs.console import log
from dragon_exp.runs.files import sync, system_reason
from dragon_exp.training.callback_host import callbacks_of
from dragon_exp.training.callbacks.base import Order, StepCallback
from dragon_exp.training.callbacks.checkpoint_hooks import call_load_hooks, call_save_hooks
from dragon_exp.training.callbacks.loop_control import LoopControl
from dragon_exp.training.module import diverged


class Checkpoints(StepCallback):
    """A thread writes a copy of the state. The loop waits, unless checkpoint.async_write is set."""

    order = Order.SAVE
    state_key = "Checkpoints"

    def __init__(self, resumed: checkpoints.Checkpoint | None) -> None:
        self.resumed = resumed
        self.best: list[float] = []  # the lowest validation losses so far
        self._saved_at = time.monotonic()
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._before_validation: tuple[dict[str, Any], dict[str, Any]] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """As Lightning does, restore users' callbacks after their own `setup`."""
        super().setup(trainer, pl_module, stage)
        if self.resumed:
            self._restore(self.resumed)
            self.strategy.ranks.wait_for_all()  # one node's disk may be slower

    def before_validation(self) -> None:
        """An interrupted validation runs again, so keep the state from before it to save."""
        callbacks = callbacks_of(self.module.trainer)
        own = [each for each in callbacks if not isinstance(each, StepCallback)]
        states = copy.deepcopy({each.state_key: each.state_dict() for each in own})
        self._before_validation = states, self.module.rates.changes(self.strategy.optimizer)

    def on_step_end(self) -> None:
        module, config = self.module, self.module.config.checkpoint
        if not module.owes_validation:
            self._before_validation = None
        if self._writing and self._writing.done():
            self.wait()
        is_old = time.monotonic() - self._saved_at >= 60 * (config.every_minutes or math.inf)
        is_old = bool(self.strategy.ranks.all_max([int(is_old)])[0])
        is_periodic = config.every and module.step % config.every == 0
        loss = module.row.get("val/loss") if module.step else None
        is_best = loss is not None and sum(old <= loss for old in self.best) < config.keep_best
        if loss is not None and is_best:
            self.best = sorted([*self.best, loss])[: config.keep_best]
        if module.stop or (module.step and (is_old or is_periodic or is_best)):
            self._save(loss)
            if module.stop or not config.async_write:
                self.wait()
                self.strategy.ranks.wait_for_all()  # the write may outlast the collectives' timeout

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def on_exception(self, *_: Any) -> None:
        if self._writing:  # let it finish, but not for ever: the other ranks may be gone
            wait([self._writing], timeout=3 if self.strategy.world_size > 1 else None)

    def _save(self, loss: float | None) -> None:
        module, dataset = self.module, self.module.batches.dataset
        name = checkpoints.checkpoint_name(module.step, module.owes_validation)
        path, config = module.folder.checkpoints / name, module.config.checkpoint
        module.clock.pause()
        self.wait()
        self.strategy.ranks.wait_for_all()
        if self.strategy.broadcast(path.exists()):  # stopped again before anything changed
            return
        module.fetch_step_metrics()
        sharded = config.format == "sharded"
        state, averaged = self._state()
        tensors, finite = take_snapshot(self.strategy, sharded, averaged)
        if not finite:
            raise diverged(module.step, "a weight has a value")
        extra: dict[str, Tensor] = {}
        # The oldest format that can hold it: 2 added averaged weights, and 3 frozen ones.
        version = 1 if averaged is None else 2
        manifest = {
            "checkpoint_format": 3 if frozen_names(self.strategy) else version,
            "step": module.step,
            "owes_validation": module.owes_validation,
            "val_loss": loss,
            "vocab_size": getattr(dataset, "vocab_size", None),
            "fingerprint": dataset.fingerprint,
            "config": to_dict(module.config),
            "state": pack(state, extra, self.strategy),
        }
        if self.strategy.is_global_zero:
            tensors |= {f"extra/{key}": tensor for key, tensor in extra.items()}
        task, write_own = module.objective.task, None
        if isinstance(task, HasRankState):
            write_own = task.snapshot_rank_state(self.strategy, config.async_write)
        group = self.strategy.ranks.writers if sharded or write_own else None
        self._writing = self._writer.submit(self._write, path, tensors, write_own, manifest, group)
        self._saved_at = time.monotonic()

    def _state(self) -> tuple[dict[str, Any], dict[str, Tensor] | None]:
        """The state besides weights and optimizer, and the weights if a hook replaced them."""
        module, strategy = self.module, self.strategy
        earlier, changes = self._before_validation or ({}, module.rates.changes(strategy.optimizer))
        states = {
            each.state_key: each.state_dict() for each in callbacks_of(module.trainer)
        } | earlier
        entries, averaged = call_save_hooks(module, states)
        changes = {k: v for part in strategy.ranks.all_gather(changes) for k, v in part.items()}
        state = {
            "module": module.progress_state(),
            "rates": {"step": module.rates.step, "changes": changes},
            "callbacks": entries.pop("callbacks", {}),
            "entries": entries,
        }
        return state, averaged

    def _restore(self, checkpoint: checkpoints.Checkpoint) -> None:
        """Load everything but the weights, which the model got before it was distributed."""
        module, strategy, reader = self.module, self.strategy, Reader(checkpoint.path)
        load_optimizer(strategy, reader)
        if isinstance(task := module.objective.task, HasRankState):
            task.load_rank_state(strategy, checkpoint)
        state = unpack(checkpoint.manifest["state"], reader.read_all("extra"), strategy)
        if checkpoint.path.parent != module.folder.checkpoints:
            # A fork has its own best checkpoints, and trains on where its parent ended early.
            state["module"]["ended_by"] = None
            state["callbacks"].pop(self.state_key, None)
            state["callbacks"].get(LoopControl.state_key, {})["stopped"] = False
        module.load_progress(checkpoint.step, checkpoint.owes_validation, state["module"])
        if rates := state.get("rates"):  # version 0.1 has none, and no entries
            module.rates.move_to(rates["step"], strategy.optimizer)
            module.rates.load_changes(rates["changes"], strategy.optimizer)
        module.rates.move_to(checkpoint.step, strategy.optimizer)
        entries = state.get("entries", {"global_step": checkpoint.step})
        call_load_hooks(module, entries | {"callbacks": state["callbacks"]}, reader)
        for callback in callbacks_of(module.trainer):
            if stored := state["callbacks"].get(callback.state_key):
                callback.load_state_dict(stored)

    def _write(
        self,
        path: Path,
        tensors: dict[str, Tensor],
        write_own: Callable[[Path], None] | None,
        manifest: dict[str, Any],
        group: Any,
    ) -> None:
        staged, config = checkpoints.staging(path), self.module.config.checkpoint
        sharded = config.format == "sharded"
        try:
            if write_own:
                _write_on_every_rank(partial(write_own, staged), group)
            if frozen_names(self.strategy):
                rank, tied = self.strategy.global_rank if sharded else None, self.strategy.aliases
                write = partial(write_frozen, staged, tensors, tied, rank)
                _write_on_every_rank(write, group if sharded else None)
            if sharded:
                write_sharded(staged, tensors, group)
            if not self.strategy.is_global_zero:
                return
            if not sharded:
                write_full(staged, tensors)
            tokenizer = getattr(self.module.batches.dataset, "tokenizer", None)
            if tokenizer and tokenizer.definition:
                (staged / checkpoints.TOKENIZER).write_text(tokenizer.definition, encoding="utf-8")
            if template := getattr(tokenizer, "chat_template", None):
                (staged / checkpoints.CHAT_TEMPLATE).write_bytes(template.encode())
            if self.module.folder.metrics_file.exists():  # a checkpoint must not outlive its rows
                sync(self.module.folder.metrics_file)
            checkpoints.commit(path, manifest)
        except (OSError, SafetensorError, CheckpointException) as error:
            shutil.rmtree(staged, ignore_errors=True)
            raise RunError(
                f"Cannot write the checkpoint {path}: {_cause(error)}. Earlier checkpoints are "
                "kept. Make room on the disk, and give the same command again."
            ) from None
        checkpoints.prune(path.parent, config)
        log.debug(f"{checkpoints.SAVED} {path.name}")

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best = state_dict["best"]


def _write_on_every_rank(write: Callable[[], None], group: Any) -> None:
    """Call `write` and wait for the other ranks. If it fails on one, all raise."""
    problem = None
    try:
        write()
    except (OSError, SafetensorError) as error:
        problem = _cause(error)
    problems = [problem]
    if group is not None:
        problems *= group.size()
        dist.all_gather_object(problems, problem, group)
    if any(problems):
        raise OSError(next(filter(None, problems)))


def _cause(error: BaseException) -> str:
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return system_reason(error)
