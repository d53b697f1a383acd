"""What test_helpers.py hands to other processes, apart from it so that they need not import PyTorch."""

import fcntl
import os
import signal
import sys
from dataclasses import replace

from protect.encoders.entries import Entry, checked


def signed(pictures):
    """Each entry's key tells which process decoded it."""
    return [replace(entry, key=os.getpid()) for entry in checked(pictures)]


def fatal_to_a_helper(owner, pictures):
    if os.getpid() != owner:
        os.kill(os.getpid(), signal.SIGKILL)
    return [Entry(one, owner) for one in pictures]


def locking_for_life(pictures):
    fcntl.flock(os.open(pictures[0], os.O_RDONLY), fcntl.LOCK_EX)
    return [Entry(pictures[0], (sys.argv[0], "torch" in sys.modules))]
