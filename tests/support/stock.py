"""The baseline: the driver's checkpoint calls, as cuda-checkpoint makes them, and plain CRIU."""

import ctypes
import os
import subprocess
from pathlib import Path


class Stock:
    def __init__(self, criu: Path) -> None:
        self._criu = criu
        # Initialised once and outside the timings, which favours the baseline.
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)

    def _call(self, function: str, *arguments: object) -> None:
        status = getattr(self._cuda, function)(*arguments)
        if status != 0:
            raise RuntimeError(f"{function} failed with {status}")

    def _steps(self, pid: int, *steps: str) -> None:
        for step in steps:
            self._call(f"cuCheckpointProcess{step}", pid, ctypes.create_string_buffer(64))

    def _run_criu(self, directory: Path, *arguments: str) -> None:
        places = ["--images-dir", str(directory), "--libdir", str(directory)]
        command = [str(self._criu), *arguments, *places]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            raise RuntimeError(f"CRIU failed:\n{result.stderr}")

    def suspend(self, pid: int) -> None:
        self._steps(pid, "Lock", "Checkpoint")

    def resume(self, pid: int) -> None:
        self._steps(pid, "Restore", "Unlock")

    def save(self, pid: int, directory: Path) -> None:
        directory.mkdir()
        self.suspend(pid)
        self._run_criu(directory, "dump", "--tree", str(pid), "--ghost-limit", "1G")
        os.sync()

    def restore(self, pid: int, directory: Path) -> None:
        self._run_criu(directory, "restore", "--restore-detached")
        self.resume(pid)
