"""With this folder on PYTHONPATH, a process's clock is ahead by CLOCK_AHEAD_NS."""

import os
import time

time.time_ns = lambda real=time.time_ns: real() + int(os.environ.get("CLOCK_AHEAD_NS", 0))
