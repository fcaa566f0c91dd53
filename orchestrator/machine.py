"""What the product reads off the machine: its clock, and its limit on open files."""

import resource
import time


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def descriptor_limit() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 2**20 if limit == resource.RLIM_INFINITY else limit
