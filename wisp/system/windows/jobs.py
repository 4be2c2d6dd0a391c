"""Job objects. A process in a job cannot leave it, and whatever it starts is in the job too."""

import os
import sys
from ctypes import Structure, byref, c_int64, c_size_t, sizeof
from ctypes.wintypes import DWORD
from functools import cache

from wisp.system.windows import api

assert sys.platform == "win32"

_EXTENDED_LIMITS = 9
_PROCESS_TIME, _PROCESS_MEMORY, _KILL_ON_JOB_CLOSE = 0x2, 0x100, 0x2000
_BELOW_NORMAL = 0x4000


class _BasicLimits(Structure):
    _fields_ = (
        ("process_time", c_int64),  # in units of 100 ns
        ("job_time", c_int64),
        ("flags", DWORD),
        ("working_set", c_size_t * 2),
        ("active_processes", DWORD),
        ("affinity", c_size_t),
        ("classes", DWORD * 2),
    )


class _Limits(Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (
        ("basic", _BasicLimits),
        ("io_counters", c_int64 * 6),
        ("process_memory", c_size_t),
        ("other_memory", c_size_t * 3),
    )


def kill_on_close() -> int:
    """A job whose processes are killed once its handle is closed, as it is however this process ends."""
    return _create(_Limits(_BasicLimits(flags=_KILL_ON_JOB_CLOSE)))


def limit_memory(max_bytes: int) -> None:
    limits = _Limits(_BasicLimits(flags=_PROCESS_MEMORY), process_memory=max_bytes)
    api.AssignProcessToJobObject(_create(limits), api.CURRENT_PROCESS)


def limit_cpu(seconds: int) -> None:
    in_all = int((os.times().user + seconds) * 10**7)
    _set_limits(_timed_job(), _Limits(_BasicLimits(flags=_PROCESS_TIME, process_time=in_all)))


@cache
def _timed_job() -> int:
    job = _create(_Limits())
    api.AssignProcessToJobObject(job, api.CURRENT_PROCESS)
    return job


def lower_priority() -> None:
    api.SetPriorityClass(api.CURRENT_PROCESS, _BELOW_NORMAL)


def _create(limits: _Limits) -> int:
    job: int = api.CreateJobObject(None, None)
    _set_limits(job, limits)
    return job


def _set_limits(job: int, limits: _Limits) -> None:
    api.SetInformationJobObject(job, _EXTENDED_LIMITS, byref(limits), sizeof(limits))
