"""Real NCCL ranks on one GPU.

NCCL refuses two ranks on one device only if it thinks that they share a host. So each rank is
started as a node of its own, with its own host id, and the bytes go through loopback sockets.
"""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import dragon_exp
from tests.support import PYTHONPATH, wait_until


def train_on_nodes(folder, count, jobs):
    """Train each list of overrides in turn, all in one launch of `count` processes."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = os.environ | {
        "PYTHONPATH": PYTHONPATH,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(count),
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }
    jobs = [[*job, f"parallel.num_nodes={count}", "parallel.devices=1"] for job in jobs]
    command = [sys.executable, "-m", "tests.parallel.nodes", json.dumps(jobs)]
    logs, nodes = [folder / f"node-{rank}.log" for rank in range(count)], []
    with ExitStack() as stack:
        stack.callback(lambda: print(*(log.read_text() for log in logs), sep="\n"))
        for rank, log in enumerate(logs):
            env = shared | {"RANK": str(rank), "NCCL_HOSTID": f"node-{rank}"}
            output = stack.enter_context(log.open("w"))
            nodes.append(subprocess.Popen(command, env=env, stdout=output, stderr=output))
            stack.callback(nodes[-1].kill)

        def has_ended():
            codes = [node.poll() for node in nodes]
            return any(codes) or None not in codes

        wait_until(has_ended, seconds=240)
        assert [node.returncode for node in nodes] == [0] * count


if __name__ == "__main__":
    for overrides in json.loads(sys.argv[1]):
        dragon_exp.train(dragon_exp.compose(overrides))
