"""Runs functions in a child process, which a crash or a hang on the device may cost."""

import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch


class ChildEnded(Exception):
    """The child died before it answered."""


class Child:
    """Forked from a server that has imported torch but never opened a device.

    An executor of the standard library cannot kill a worker, nor say how one died.
    """

    def __init__(self) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def call(self, seconds: float, function: Callable[..., Any], *args: Any) -> Any:
        """Raises TimeoutError or ChildEnded. The function itself must not raise."""
        try:
            self._pipe.send((function, args))
            if not self._pipe.poll(seconds):
                raise TimeoutError(f"no result in {seconds:g} s")
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise ChildEnded(f"exit code {self._process.exitcode}") from None

    def close(self, patience: float = 0) -> None:
        self._pipe.close()
        self._process.join(patience)
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # workers would outlive a killed child
    torch.set_num_threads(1)
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            return
        pipe.send(function(*args))
