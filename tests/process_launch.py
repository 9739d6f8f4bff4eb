"""A launcher for tests that need two distributed processes."""

import os
import socket
import subprocess
import sys


def run_torchrun(*arguments):
    """Run `torchrun` with two local processes, assert that it succeeds, and return its stdout."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _, port = probe.getsockname()
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    loopback_environment = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    process = subprocess.run(
        [*command, *map(str, arguments)],
        env=os.environ | loopback_environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout
