"""Simulate two hosts with network namespaces joined by a veth pair. Requires root."""

import contextlib
import os
import subprocess
import time
from dataclasses import dataclass

_INTERFACE = "cable"


def _run_ip(*args):
    return subprocess.run(["ip", *args], check=True, capture_output=True, text=True).stdout


@dataclass(frozen=True)
class Hosts:
    names: list[str]

    def command(self, mpiexec, program):
        """Return a command that runs `program` on each host, with MPICH's shared memory
        disabled.
        """
        settings = ["MPIR_CVAR_NOLOCAL=1", "MPIR_CVAR_CH4_NETMOD=ofi", "FI_PROVIDER=tcp"]
        first, second = (["-n", "1", "ip", "netns", "exec", x, *program] for x in self.names)
        return ["env", *settings, f"FI_TCP_IFACE={_INTERFACE}", mpiexec, *first, ":", *second]

    def bytes_sent(self):
        """Return the number of bytes that the first host has sent over the veth pair."""
        counter_path = f"/sys/class/net/{_INTERFACE}/statistics/tx_bytes"
        return int(_run_ip("netns", "exec", self.names[0], "cat", counter_path))


@contextlib.contextmanager
def create_two_hosts():
    names = [f"pullback-{os.getpid()}-{side}" for side in "ab"]
    with contextlib.ExitStack() as stack:
        for name in names:
            _run_ip("netns", "add", name)
            stack.callback(_run_ip, "netns", "delete", name)
        peer = "peer", "name", _INTERFACE, "netns", names[1]
        _run_ip("-n", names[0], "link", "add", _INTERFACE, "type", "veth", *peer)
        for host_number, name in enumerate(names, 1):
            _run_ip("-n", name, "address", "add", f"192.0.2.{host_number}/24", "dev", _INTERFACE)
            for link in "lo", _INTERFACE:
                _run_ip("-n", name, "link", "set", link, "up")
        # The kernel takes up to a second to see a carrier, and MPI ignores a link that has none.
        deadline = time.monotonic() + 10
        while not all(
            "state UP" in _run_ip("-n", name, "link", "show", _INTERFACE) for name in names
        ):
            assert time.monotonic() < deadline, "The link did not come up."
            time.sleep(0.05)
        yield Hosts(names)
