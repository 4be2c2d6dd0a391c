"""How much of the machine this process, or a command, may use."""

import os
import signal
import sys
from contextlib import suppress
from typing import NamedTuple

if sys.platform == "win32":
    from wisp.system.windows import jobs, selector
else:
    import resource

_OPEN_MAX = 10240  # what every macOS allows, though it may report that there is no limit


class Caps(NamedTuple):
    memory_bytes: int  # of each process
    processes: int | None  # with their threads. Outside a user namespace, all of the user's would count.


def cap_command(pid: int, caps: Caps) -> None:
    """Cap a process that has started no other yet, and make it the first to be killed for lack of memory."""
    if sys.platform == "linux":
        with suppress(ProcessLookupError, FileNotFoundError):  # it has ended already
            # Its data, not its address space, of which Java and WebAssembly reserve far more than they use.
            _lower(pid, resource.RLIMIT_DATA, caps.memory_bytes)
            if caps.processes:
                _lower(pid, resource.RLIMIT_NPROC, caps.processes)
            with open(f"/proc/{pid}/oom_score_adj", "wb", buffering=0) as score:
                score.write(b"1000")


def _lower(pid: int, kind: int, cap: int) -> None:
    """For good, and never to more than this process may have."""
    if sys.platform == "linux":
        present = resource.getrlimit(kind)[0]
        lowest = cap if present == resource.RLIM_INFINITY else min(cap, present)
        resource.prlimit(pid, kind, (lowest, lowest))


def raise_descriptor_limit() -> None:
    """Each caller that waits for a Run holds a connection, and the usual limit is only 256 or 1024."""
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_MAX if hard == resource.RLIM_INFINITY else min(hard, 65536)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def descriptor_limit() -> int:
    if sys.platform == "win32":
        limit = selector.MAX_SOCKETS
    else:
        soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        limit = _OPEN_MAX if soft == resource.RLIM_INFINITY else soft
    return limit


def limit_memory(max_bytes: int) -> None:
    with suppress(ValueError, OSError):  # macOS refuses this limit
        if sys.platform == "win32":
            jobs.limit_memory(max_bytes)
        else:
            resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))


def limit_cpu(seconds: int) -> None:
    """End this process once it has used that much more. Each call replaces the last."""
    if sys.platform == "win32":
        jobs.limit_cpu(seconds)
    else:
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, seconds)


def disable_core_dumps() -> None:
    if sys.platform != "win32":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def lower_priority() -> None:
    if sys.platform == "win32":
        jobs.lower_priority()
    else:
        os.nice(10)


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
