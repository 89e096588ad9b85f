"""What every process of the product's own sets up first. A program that imports it keeps its own settings."""

import ctypes
import os
import re
import resource

PROXY_VARIABLES = ("all_proxy", "http_proxy", "https_proxy")
_ALL_PAGES_ONCE_USED = 1 | 2 | 4  # MCL_CURRENT, MCL_FUTURE and MCL_ONFAULT


def prepare_process() -> None:
    for name, value in os.environ.items():
        if name.lower() in PROXY_VARIABLES:  # GNOME's spelling, which httpx does not know
            os.environ[name] = re.sub("^socks://", "socks5://", value)
    # A core dump or swap would put frames on the disk. Under any limit, locked memory would make allocations fail.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] == resource.RLIM_INFINITY:
        ctypes.CDLL(None).mlockall(_ALL_PAGES_ONCE_USED)
