"""What the product reads off the machine: its limit on open files, and its shortages."""

import errno
import resource

NO_DESCRIPTORS = frozenset({errno.EMFILE, errno.ENFILE})
_PASSING = NO_DESCRIPTORS | {errno.ENOMEM, errno.EAGAIN, errno.ESTALE, errno.ETIMEDOUT}


def descriptor_limit() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 2**20 if limit == resource.RLIM_INFINITY else limit


def descriptors_for_requests() -> int:
    """How many descriptors requests may use: most of them, leaving the rest to tools and the application."""
    return max(1, descriptor_limit() * 3 // 4 - 16)


def is_passing(error: OSError) -> bool:
    """Whether an error is temporary: the machine is short of descriptors or memory, or cut off from a disk."""
    return error.errno in _PASSING
