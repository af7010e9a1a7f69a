"""Puts the double's Python kernels into the graphs that cann.c captures."""

import ctypes
import traceback

import torch

_cann = ctypes.CDLL("libascendcl.so")
_cann.is_capturing.restype = ctypes.c_bool
_Task = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_tasks = []  # C holds only their addresses

is_capturing = _cann.is_capturing


def issue(work):
    """Runs `work` now, or in each replay of the graph that is being captured.

    It must hold host views and no `npu` tensor: a real graph keeps no memory alive.
    """
    if not is_capturing():
        return work()

    @_Task
    def task(_):
        try:
            with torch.inference_mode():  # in which a tensor of either mode can be written
                work()
        except Exception:  # ctypes would print it, and report success
            traceback.print_exc()
            return 1
        return 0

    _tasks.append(task)
    _cann.add_task(task, None)
    return None
