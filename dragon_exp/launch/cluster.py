"""Detect from the environment that torchrun or srun started this process, and as which rank."""

import os
import threading
import time
from dataclasses import dataclass

import psutil

from dragon_exp.config.layout import Layout
from dragon_exp.errors import UsageError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM's batch and interactive steps, which are one process


@dataclass(frozen=True)
class Launcher:
    name: str
    rank: int
    local_rank: int
    world: int
    per_node: int

    def check(self, layout: Layout) -> None:
        if self.world % self.per_node:
            raise UsageError(
                f"{self.name} started {self.world} processes, and not as many on each node. "
                "Give every node the same number, as with --ntasks-per-node."
            )
        if (self.world, self.per_node) != (layout.world, layout.devices):
            nodes = self.world // self.per_node
            fix = f"parallel.num_nodes={nodes} parallel.devices={self.per_node}"
            raise UsageError(
                f"{self.name} started {self.world} processes on {nodes} node{'s' * (nodes > 1)}, "
                f"but the config asks for {layout.world} on {layout.num_nodes}. "
                f"Set {'parallel=ddp ' * (layout.name == 'single')}{fix}, or change the launch."
            )

    def set_master_address(self) -> None:
        """Set MASTER_ADDR and MASTER_PORT, which srun leaves to the program."""
        env = os.environ
        if self.name == "srun":
            from lightning.pytorch.plugins.environments import SLURMEnvironment

            nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "127.0.0.1")
            env.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(nodes))
            job, step = (int(env.get(f"SLURM_{name}_ID", 0)) for name in ("JOB", "STEP"))
            # A job's steps may run side by side on one node.
            env.setdefault("MASTER_PORT", str(15000 + (job + 997 * step) % 10000))


def exit_with_parent() -> None:
    """End this process when its parent does. torchrun's workers would train on without it."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()


def find_launcher() -> Launcher | None:
    env = os.environ
    if {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"} <= env.keys():
        world = int(env["WORLD_SIZE"])
        per_node = int(env.get("LOCAL_WORLD_SIZE", world))
        return Launcher("torchrun", int(env["RANK"]), int(env["LOCAL_RANK"]), world, per_node)
    world = int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS", "1"))
    if world > 1 and "SLURM_PROCID" in env and _is_in_step() and not _is_typed_in_a_shell():
        nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES", "1"))
        rank, local_rank = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"])
        return Launcher("srun", rank, local_rank, world, max(1, world // nodes))
    return None


def _is_in_step() -> bool:
    """Whether srun started this. A batch script and salloc's shell see SLURM_NTASKS too."""
    env = os.environ
    if "SLURM_STEP_ID" in env:  # SLURM prints the special ids signed in some places
        return 0 <= int(env["SLURM_STEP_ID"]) < _FIRST_SPECIAL_STEP
    return "MASTER_ADDR" in env and env.get("ENVIRONMENT") != "BATCH"


def _is_typed_in_a_shell() -> bool:
    """Whether this is a command typed under `srun --pty bash`, which only task 0 runs.

    SLURM_PTY_PORT is not enough, since the tasks of an srun typed in that shell inherit it. Those
    have no terminal, and only an interactive shell gives a command its own process group.
    """
    env = os.environ
    if "SLURM_PTY_PORT" not in env or env["SLURM_PROCID"] != "0":
        return False
    try:
        task = psutil.Process(int(env["SLURM_TASK_PID"]))
        return task.terminal() is not None and os.getpgid(task.pid) != os.getpgrp()
    except (KeyError, OSError, psutil.Error):  # a container may hide the task
        return True
