"""Ranks that torchrun or srun started."""

import os
import threading
import time
from dataclasses import dataclass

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
        if (self.world, self.per_node) != (layout.world, layout.devices):
            nodes = self.world // self.per_node
            fix = f"parallel.num_nodes={nodes} parallel.devices={self.per_node}"
            raise UsageError(
                f"{self.name} started {self.world} processes on {nodes} node{'s' * (nodes > 1)}, "
                f"but the config asks for {layout.world} on {layout.num_nodes}. "
                f"Set {'parallel=ddp ' * (layout.name == 'single')}{fix}, or change the launch."
            )

    def prepare(self) -> None:
        """Say where the ranks meet, which srun leaves to the program."""
        env = os.environ
        if self.name == "srun":
            from lightning.pytorch.plugins.environments import SLURMEnvironment

            nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "127.0.0.1")
            env.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(nodes))
            env.setdefault("MASTER_PORT", str(15000 + int(env.get("SLURM_JOB_ID", 0)) % 10000))


def follow_parent() -> None:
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
    # A batch script sees SLURM_NTASKS too, so that alone does not mean that srun started us.
    in_step = int(env.get("SLURM_STEP_ID", _FIRST_SPECIAL_STEP)) < _FIRST_SPECIAL_STEP
    world = int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS", "1"))
    if world > 1 and "SLURM_PROCID" in env and (in_step or "MASTER_ADDR" in env):
        nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES", "1"))
        rank, local_rank = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"])
        return Launcher("srun", rank, local_rank, world, max(1, world // nodes))
    return None
