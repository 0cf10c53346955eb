"""Under torchrun or srun, check every rank's GPU and network before forming process groups."""

import ipaddress
import json
import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

from dragon_exp.config.layout import Layout
from dragon_exp.config.schema import Config
from dragon_exp.errors import RunError, UsageError
from dragon_exp.launch.cluster import Launcher
from dragon_exp.parallel.ranks import LOOPBACK, Ranks


class Peer(NamedTuple):
    host: str
    address: str  # the rank's address on its route to MASTER_ADDR
    gpu: str | None  # the UUID of the GPU that the rank would use


# A process meets its peers only once. The store is kept because the process group uses its server.
_RENDEZVOUS: dict[Launcher, tuple[Any, list[Peer]]] = {}


def join(launcher: Launcher, config: Config, layout: Layout) -> Ranks:
    launcher.set_master_address()
    minutes = config.parallel.timeout_minutes
    if launcher not in _RENDEZVOUS:
        _RENDEZVOUS[launcher] = _exchange_peers(launcher, timedelta(minutes=minutes or 30))
    _, peers = _RENDEZVOUS[launcher]
    if config.trainer.accelerator != "cpu":
        check_gpus(peers, layout.backend)
    if "GLOO_SOCKET_IFNAME" not in os.environ and (name := gloo_interface(peers, launcher.rank)):
        os.environ["GLOO_SOCKET_IFNAME"] = name
    ranks = Ranks.join(layout, launcher.rank, launcher.local_rank, "env://", minutes)
    if layout.backend == "nccl" and torch.cuda.device_count() < launcher.per_node:
        check_hidden_gpus(ranks.device)
    return ranks


def check_gpus(peers: Sequence[Peer], backend: str) -> None:
    """Refuse ranks that lack a GPU or share one. All ranks have `peers`, so all raise together."""
    fix = "Start one task for each GPU (--ntasks-per-node=N --gpus-per-node=N)"
    without = [rank for rank, peer in enumerate(peers) if peer.gpu is None]
    if 0 < len(without) < len(peers):
        raise UsageError(
            f"Rank {without[0]} on {peers[without[0]].host} sees no GPU, and other ranks do. "
            f"{fix}, or set trainer.accelerator=cpu."
        )
    users: dict[tuple[str, str | None], int] = {}
    for rank, peer in enumerate(peers if backend == "nccl" else ()):
        if (first := users.setdefault((peer.host, peer.gpu), rank)) != rank:
            raise UsageError(
                f"Ranks {first} and {rank} would share a GPU on {peer.host}, which NCCL does not "
                f"allow. {fix}, or set parallel.backend=gloo."
            )


def check_hidden_gpus(device: torch.device) -> None:
    """Try an all-reduce: not every NCCL and cluster can reach a GPU that a task cannot see."""
    try:
        ones = torch.ones(1, device=device)
        dist.all_reduce(ones)
        ones.item()
    except RuntimeError as error:
        raise RunError(
            "NCCL cannot connect tasks that each see only their own GPU. Use --gpus-per-node in "
            f"place of --gpus-per-task, or add --gpu-bind=none. NCCL says: {error}"
        ) from None


def gloo_interface(peers: Sequence[Peer], rank: int) -> str | None:
    """The network interface for gloo. With None, gloo listens on the host name's address."""
    outer = [peer.address for peer in peers if not _is_loopback(peer.address)]
    if not outer or all(peer.address == outer[0] for peer in peers):
        return LOOPBACK  # one machine
    if not _is_loopback(_own_address(socket.gethostname())):
        return None
    address = peers[rank].address
    if _is_loopback(address):  # MASTER_ADDR is this node's own name
        address = _own_address(outer[0])
    for name, entries in psutil.net_if_addrs().items():
        if not _is_loopback(address) and any(entry.address == address for entry in entries):
            return str(name)
    raise UsageError(
        f"{peers[rank].host} has no interface that leads to the other nodes. Name one in "
        "GLOO_SOCKET_IFNAME."
    )


def _exchange_peers(launcher: Launcher, timeout: timedelta) -> tuple[Any, list[Peer]]:
    try:
        store, *_ = next(dist.rendezvous("env://", launcher.rank, launcher.world, timeout=timeout))
        gpu, count = None, torch.cuda.device_count()
        if count:
            gpu = str(torch.cuda.get_device_properties(launcher.local_rank % count).uuid)
        host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
        ours = Peer(host, _own_address(os.environ["MASTER_ADDR"]), gpu)
        store.set(f"peer/{launcher.rank}", json.dumps(ours))
        answers = [store.get(f"peer/{rank}") for rank in range(launcher.world)]
        return store, [Peer(*json.loads(answer)) for answer in answers]
    except dist.DistError as error:
        raise RunError(
            f"The {launcher.world} ranks of {launcher.name} did not all meet at "
            f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}. Every rank must run the "
            f"same command, and reach that address within parallel.timeout_minutes. {error}"
        ) from None


def _own_address(destination: str) -> str:
    """This node's address on the route to `destination`, or loopback. Nothing is sent."""
    try:
        family, kind, _, _, place = socket.getaddrinfo(destination, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(place)
            return str(probe.getsockname()[0])
    except OSError:
        return "127.0.0.1"


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
