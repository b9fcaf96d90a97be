"""Two processes that reach each other as two machines would: by a network link between their namespaces."""

import ctypes
import multiprocessing
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import wick
from spmd_helpers import forked, line, sharded

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
ROWS = 64


def unshare(flags):
    return ctypes.CDLL(None).unshare(flags) == 0


def ip(command):
    subprocess.run([IP, *command.split()], check=True)


def compute(rank):
    for command in (
        f"address add 10.0.0.{rank + 1}/24 dev link{rank}",
        f"link set link{rank} up",
        "link set lo up",
    ):
        ip(command)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="10.0.0.1", MASTER_PORT="29500")
    os.environ.update(GLOO_SOCKET_IFNAME=f"link{rank}", WICK_TIMEOUT="120")
    torch.manual_seed(0)
    x, up, down = torch.randn(ROWS, 32), torch.randn(32, 16), torch.randn(16, 32)
    hidden = (x.to(wick.device()) @ sharded(up, line(), None, "x")).relu()
    torch.testing.assert_close((hidden @ sharded(down, line(), "x", None)).cpu(), (x @ up).relu() @ down)
    [traffic] = [row for row in Path("/proc/self/net/dev").read_text().splitlines() if f"link{rank}:" in row]
    return os.readlink("/proc/self/ns/net"), int(traffic.split()[1])


def second_machine(has_moved, has_link):
    assert unshare(CLONE_NEWNET)
    has_moved.set()
    has_link.wait()
    return compute(1)


def first_machine():
    user, group = os.getuid(), os.getgid()
    if not unshare(CLONE_NEWUSER | CLONE_NEWNET):
        return None
    for name, text in [("uid_map", f"0 {user} 1"), ("setgroups", "deny"), ("gid_map", f"0 {group} 1")]:
        Path("/proc/self", name).write_text(text)
    has_moved, has_link = (multiprocessing.get_context("fork").Event() for _ in range(2))
    with forked(second_machine, (has_moved, has_link)) as [(second, its_result)]:
        assert has_moved.wait(120)
        ip(f"link add name link0 type veth peer name link1 netns {second.pid}")
        has_link.set()
        return compute(0), its_result()


@pytest.mark.skipif(IP is None, reason="needs ip, from iproute2")
def test_a_sharded_mlp_across_two_network_namespaces():
    with forked(first_machine, ()) as [(_, result)]:
        machines = result()
    if machines is None:
        pytest.skip("this system does not let the test make namespaces")
    assert len({os.readlink("/proc/self/ns/net"), *(namespace for namespace, _ in machines)}) == 3
    assert all(received >= 4 * ROWS * 32 for _, received in machines)
