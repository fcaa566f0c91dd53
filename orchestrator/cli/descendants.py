"""Finding the processes that a child has started, however deep, and those that it has left behind."""

import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress

_SET_DUMPABLE, _SET_CHILD_SUBREAPER = 4, 36


def prepare_to_be_a_parent() -> None:
    """On Linux, adopt orphaned descendants, and let only root read our environment, which has the real keys."""
    if sys.platform == "linux":
        with suppress(ImportError):  # Python can be built without it.
            import ctypes

            for option, value in ((_SET_CHILD_SUBREAPER, 1), (_SET_DUMPABLE, 0)):
                ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def descendants(leaving_out: Collection[int | None] = ()) -> list[int]:
    """This process's live descendants, parents first. Leaving a process out leaves out its descendants too."""
    children: dict[int, list[int]] = defaultdict(list)
    for pid, state, parent in _from_proc() if sys.platform == "linux" else _from_ps():
        if not state.startswith(b"Z") and int(pid) not in leaving_out:
            children[int(parent)].append(int(pid))
    found = [os.getpid()]
    for each in found:
        found += children.pop(each, ())
    return found[1:]


def _from_proc() -> Iterator[list[bytes]]:
    with suppress(OSError):
        for pid in filter(bytes.isdigit, os.listdir(b"/proc")):
            with suppress(OSError), open(b"/proc/%b/stat" % pid, "rb", buffering=0) as file:
                # The name comes first, in brackets, and may hold anything.
                if fields := file.read().rpartition(b")")[2].split():
                    yield [pid, *fields[:2]]


def _from_ps() -> Iterator[list[bytes]]:
    listing = ["ps", "-A", "-o", "pid=", "-o", "state=", "-o", "ppid="]
    with suppress(OSError), subprocess.Popen(listing, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as ps:
        rows = [line.split() for line in ps.communicate()[0].splitlines()]
        yield from (row for row in rows if int(row[0]) != ps.pid)
