"""Ranks that a launcher started: timeouts, a shared disk, GPUs and network interfaces."""

import json
import os
import re
import socket
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback

from dragon_exp import RunError, UsageError
from dragon_exp.config.layout import Machine
from dragon_exp.launch import local_ranks, open_run, rendezvous
from dragon_exp.launch.rendezvous import Peer
from dragon_exp.runs import checkpoints, folder
from tests.support import Lab, Run, assert_same_result, needs_gpu

NODES = ["parallel=ddp", "parallel.num_nodes=2", "parallel.devices=1"]
SHORT = ["trainer.max_steps=2", "data.val_max_tokens=16"]
SECONDS = 5
IMPATIENT = f"parallel.timeout_minutes={SECONDS / 60}"


def on_nodes(work, lab, started=2):
    """What `work(lab, rank)` returns on each of two one-process nodes."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    env |= {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    context, nodes, pipes = local_ranks.start_fork_server(), [], []
    try:
        for rank in range(started):
            ours, theirs = context.Pipe()
            nodes.append(context.Process(target=_node, args=(work, lab, rank, env, theirs)))
            nodes[-1].start()
            theirs.close()
            pipes.append(ours)
        return [pipe.recv() if pipe.poll(180) else "no answer" for pipe in pipes]
    finally:
        for node in nodes:
            node.kill()
            node.join()


def _node(work, lab, rank, env, pipe):
    os.environ.clear()
    os.environ.update(env, RANK=str(rank))
    pipe.send(work(lab, rank))
    threading.Event().wait()  # rank 0 holds the store


def outcome(lab, *overrides, name="run"):
    try:
        return lab.train(*overrides, name=name).summary["status"]
    except (RunError, UsageError) as error:
        return f"{type(error).__name__}: {error}"


def callback(name):
    return f"callbacks.probe._target_={__name__}.{name}"


class Timeouts(Callback):
    def on_train_end(self, trainer, _):
        groups = dist.distributed_c10d._world.pg_map
        options = [group._get_backend(group._device_types[0]).options for group in groups]
        minutes = [each._timeout.total_seconds() / 60 for each in options]
        if trainer.is_global_zero:
            Path(trainer.default_root_dir, "minutes.json").write_text(json.dumps(minutes))


@pytest.mark.parametrize(
    ("layout", "minutes", "device"),
    [
        ("hybrid", 7, "cpu"),
        ("deepspeed_pipeline", 7, "cpu"),
        ("ddp", None, "cpu"),
        pytest.param("deepspeed_zero", 7, "cuda", marks=needs_gpu),
    ],
)
def test_every_group_has_the_timeout(lab, layout, minutes, device):
    keys = [f"parallel={layout}", f"trainer.accelerator={device}", callback("Timeouts")]
    keys.append(f"parallel.devices={2 if device == 'cpu' else 1}")
    run = lab.train(*SHORT, *keys, f"parallel.timeout_minutes={minutes or 'null'}")
    others = [each for each in run.read("minutes.json") if each != 7 * 24 * 60]
    assert set(others) == {minutes or 30}
    assert len(others) > 2 or layout == "ddp"  # the world's, ours, and a library's


class Stuck(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_rank == 1:
            time.sleep(SECONDS + 2)
            raise ZeroDivisionError


def slowed(owner, name):
    """The function's first call outlasts the timeout."""
    function, pauses = getattr(owner, name), [SECONDS + 1]

    def slow(*arguments, **options):
        time.sleep(pauses.pop() if pauses else 0)
        return function(*arguments, **options)

    return patch.object(owner, name, slow)


def slow_then_stuck(lab, rank):
    outcomes = [outcome(lab, *NODES, *SHORT, name="first")]  # with the default timeout
    with slowed(open_run, "build_dataset"), slowed(checkpoints, "commit"):
        outcomes.append(outcome(lab, *NODES, IMPATIENT, "checkpoint.every=4"))
    with slowed(checkpoints, "commit"):
        saves = ["checkpoint.every=1", "checkpoint.async_write=true"]
        outcomes.append(outcome(lab, *NODES, *SHORT, IMPATIENT, *saves, name="async"))
    return [*outcomes, outcome(lab, *NODES, IMPATIENT, callback("Stuck"), name="stuck")]


def test_the_timeout_ends_a_stuck_step_but_not_a_long_tokenization_or_save(lab, shared_lab):
    first, second = on_nodes(slow_then_stuck, lab)
    assert first[:3] == second[:3] == ["finished"] * 3
    assert_same_result(Run(lab.folder / "run"), shared_lab.reference())
    assert f"Timed out waiting {SECONDS}000ms" in first[3]
    assert first[3].endswith("raise parallel.timeout_minutes.")


def alone(lab, rank):
    return outcome(lab, *NODES, "parallel.timeout_minutes=0.01")


def test_a_rank_that_never_comes_is_reported(lab):
    (error,) = on_nodes(alone, lab, started=1)
    assert error.startswith("RunError: The 2 ranks of torchrun did not all meet at 127.0.0.1")
    assert not list(lab.folder.iterdir())


class CachedMisses:
    """An NFS client: a name that was missing stays so, until its folder is opened again."""

    def __init__(self, *missing):
        self.missing, self.learned = set(missing), []

    def __enter__(self):
        def looking(real):
            def look(path, **options):
                if not isinstance(path, int) and self.missing & {Path(path), *Path(path).parents}:
                    raise FileNotFoundError(2, "cached", path)
                try:
                    return real(path, **options)
                except FileNotFoundError:
                    self.learned.append(Path(path))
                    raise

            return look

        def scandir(path, real=os.scandir):
            self.missing = {each for each in self.missing if str(each.parent) != str(path)}
            return real(path)

        spies = {"stat": looking(os.stat), "lstat": looking(os.lstat), "scandir": scandir}
        self.patch = patch.multiple(os, **spies)
        self.patch.start()
        return self

    def __exit__(self, *_):
        self.patch.stop()


def troubled_nodes(lab, rank):
    def train(name, *more):
        return outcome(lab, *NODES, *SHORT, *more, name=name)

    found = {}
    with CachedMisses() as disk:
        found["plain"] = train("plain")
    found["looked early"] = lab.folder / "plain" in disk.learned
    with CachedMisses(*[lab.folder / "cached"] * rank):
        found["cached"] = train("cached")
    with patch("dragon_exp.training.fit.wait_for_file", lambda _: rank == 0):
        found["unshared"] = train("unshared")
    with patch(
        "dragon_exp.training.fit.build_dataset", lambda *_: SimpleNamespace(fingerprint="other")
    ):
        found["other data"] = train("other")
    with patch("dragon_exp.training.fit.build_dataset", side_effect=UsageError("no such file")):
        found["no data"] = train("none")
    with patch.object(open_run, "build_dataset", side_effect=ZeroDivisionError("planted")):
        found["crash"] = train("crash")
    found["refused"] = train("plain", "seed=5")
    return found


@pytest.fixture(scope="module")
def troubles(tmp_path_factory, corpora):
    return on_nodes(troubled_nodes, Lab(tmp_path_factory.mktemp("nodes"), corpora))


def test_only_rank_0_looks_for_the_folder_before_it_exists(troubles):
    assert [found["looked early"] for found in troubles] == [True, False]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("plain", "finished"),
        ("cached", "finished"),
        ("unshared", "RunError: Rank 1 does not find .* a disk that all nodes share"),
        ("other data", "RunError: Rank 0 finds other data"),
        ("no data", "RunError: Rank 0 cannot read the data: no such file"),
        ("crash", "(?s)RunError: Rank 0 failed.*planted"),
        ("refused", "UsageError: .* other settings"),
    ],
)
def test_all_nodes_end_alike(troubles, case, expected):
    assert all(re.match(expected, found[case]) for found in troubles), [f[case] for f in troubles]


def test_a_folder_that_never_appears_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "NFS_SECONDS", 0.1)
    assert not folder.wait_for_file(tmp_path / "run" / "config.yaml")


@pytest.mark.parametrize(
    ("gpus", "backend", "refusal"),
    [
        (["a", "b"], "nccl", None),
        (["a", "a"], "gloo", None),
        ([None, None], "gloo", None),
        (["a", "b", "a"], "nccl", "Ranks 0 and 2 would share a GPU on node"),
        (["a", None], "nccl", "Rank 1 on node sees no GPU"),
        (["a", None], "gloo", "Rank 1 on node sees no GPU"),
    ],
)
def test_each_nccl_rank_needs_a_gpu_of_its_own(gpus, backend, refusal):
    with pytest.raises(UsageError, match=refusal) if refusal else nullcontext():
        rendezvous.check_gpus([Peer("node", "127.0.0.1", gpu) for gpu in gpus], backend)


@contextmanager
def one_gpu():
    gpu = {"device_count": lambda: 1, "get_device_properties": lambda _: SimpleNamespace(uuid="a")}
    with (
        patch("dragon_exp.hardware.devices.this_machine", return_value=Machine(1, launched=1)),
        patch.multiple(torch.cuda, set_device=Mock(), **gpu),
    ):
        yield


def sharing_a_gpu(lab, rank):
    with nullcontext() if torch.cuda.is_available() else one_gpu():
        return outcome(lab, *NODES, "trainer.accelerator=cuda")


def test_more_tasks_than_gpus_are_refused_on_every_rank(lab):
    for error in on_nodes(sharing_a_gpu, lab):
        assert error.startswith("UsageError: Ranks 0 and 1 would share a GPU")


def nccl_after_gloo(lab, rank):
    os.environ |= {"NCCL_HOSTID": str(rank), "GLOO_SOCKET_IFNAME": rendezvous.LOOPBACK}
    dist.init_process_group("gloo")
    with one_gpu():
        return outcome(lab, *NODES, "trainer.accelerator=cuda")


def test_a_run_does_not_take_a_group_of_another_backend(lab):
    for error in on_nodes(nccl_after_gloo, lab):
        assert error.startswith("UsageError: This process has joined a group on gloo")


def seeing_one_gpu(lab, rank):
    """Two tasks of one node. NCCL takes them for two hosts, so one GPU serves as two."""
    os.environ |= {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": "2", "NCCL_HOSTID": str(rank)}
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return outcome(lab, "parallel=fsdp", "trainer.accelerator=cuda", "trainer.precision=fp32")


@needs_gpu
def test_tasks_that_each_see_one_gpu_train(lab, shared_lab):
    assert on_nodes(seeing_one_gpu, lab) == ["finished"] * 2
    assert_same_result(Run(lab.folder / "run"), shared_lab.reference())


def test_nccls_failure_between_hidden_gpus_names_the_fix(monkeypatch):
    error = dist.DistBackendError("Cuda failure 101 'invalid device ordinal'")
    monkeypatch.setattr(dist, "all_reduce", Mock(side_effect=error))
    with pytest.raises(RunError, match=r"--gpu-bind=none.*invalid device ordinal"):
        rendezvous.check_hidden_gpus(torch.device("cpu"))


@pytest.mark.parametrize(
    ("addresses", "rank", "by_name", "expected"),
    [
        (["127.0.0.1", "127.0.0.1"], 1, "127.0.0.1", rendezvous.LOOPBACK),
        (["192.0.2.1", "192.0.2.1"], 1, "192.0.2.1", rendezvous.LOOPBACK),
        (["192.0.2.1", "192.0.2.2"], 0, "192.0.2.1", None),
        (["192.0.2.2", "192.0.2.1"], 1, "127.0.0.1", "ib0"),
        (["127.0.0.1", "192.0.2.2"], 0, "127.0.0.1", "ib0"),
        (["127.0.0.1", "203.0.113.2"], 0, "127.0.0.1", UsageError),
    ],
)
def test_gloo_gets_an_interface_that_leads_to_the_others(
    monkeypatch, addresses, rank, by_name, expected
):
    """A table stands for the node's routes."""
    cards = {"lo": "127.0.0.1", "docker0": "198.51.100.1", "ib0": "192.0.2.1"}
    cards = {name: [SimpleNamespace(address=address)] for name, address in cards.items()}
    routes = {socket.gethostname(): by_name, "192.0.2.2": "192.0.2.1", "203.0.113.2": "127.0.0.1"}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: cards)
    monkeypatch.setattr(rendezvous, "_own_address", routes.get)
    peers = [Peer("node", address, None) for address in addresses]
    with pytest.raises(UsageError, match="GLOO_") if expected is UsageError else nullcontext():
        assert rendezvous.gloo_interface(peers, rank) == expected


def test_a_name_that_means_loopback_or_nothing_gives_loopback(monkeypatch):
    assert rendezvous._own_address("127.0.0.1") == "127.0.0.1"
    monkeypatch.setattr(socket, "getaddrinfo", Mock(side_effect=socket.gaierror))
    assert rendezvous._own_address("node") == "127.0.0.1"
