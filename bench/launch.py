"""Starts MPI ranks on this machine, which communicate only by loopback and shared memory."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parent.parent
MPIEXEC = Path(sysconfig.get_path("scripts")) / "mpiexec"
"""The launcher of the `mpich` package."""

LOOPBACK = ["-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", "127.0.0.1", "-iface", "lo"]
SETTINGS = {"UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo", "OPENBLAS_NUM_THREADS": "1"}


def launch_ranks(ranks, *arguments, timeout):
    """Run Python with these arguments on each rank. Returns the exit status and all output."""
    command = [MPIEXEC, *LOOPBACK, "-n", str(ranks), sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command,
        env=os.environ | SETTINGS,
        cwd=ROOT,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as launcher:
        try:
            output, _ = launcher.communicate(timeout=timeout)
        finally:
            launcher.terminate()  # it passes that on to its ranks
    return launcher.returncode, output
