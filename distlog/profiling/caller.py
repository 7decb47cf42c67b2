"""Which thread and process a call comes from, without the system call that `os.getpid` makes."""

import os
import sys
import threading


class _Caller(threading.local):
    def __init__(self) -> None:
        self.identify()

    def identify(self) -> None:
        self.pid = os.getpid()
        self.thread = object()  # unlike a thread's id, it is not shared with a forked child
        self.python_thread = threading.current_thread()


caller = _Caller()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=caller.identify)
