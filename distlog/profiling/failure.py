"""Describes the exception that ends a rank."""

import re
import traceback

from distlog.profiling.pulse import place_in
from distlog.record.messages import Failure

_MAX_LINES, _MAX_LINE_LENGTH = 200, 1000
# What torch raises on the ranks that were only waiting for the one that failed.
_FROM_A_PEER = re.compile(
    r"gloo.*(Connection (closed|reset)|Timed out|(Read|write\w*) error|Broken pipe)|NCCL (error|communicator)"
    r"|remote process exited|did not come to all_reduce",
    re.IGNORECASE,
)


def cause_of(error: BaseException | None) -> BaseException | None:
    """The exception behind an exit, or None if the exit is a wanted one."""
    if isinstance(error, SystemExit):  # mp.spawn turns a worker's exception into one of these
        return (error.__context__ or error) if error.code else None
    return error


def describe(error: BaseException) -> Failure:
    frames = [
        (f.f_code.co_filename, line or 0, f.f_code.co_name)
        for f, line in traceback.walk_tb(error.__traceback__)
    ]
    summary = traceback.format_exception_only(error)[-1].strip().splitlines()[0][:300]
    lines = "".join(traceback.format_exception(error)).splitlines()[-_MAX_LINES:]
    return Failure(
        summary,
        place_in(frames[::-1]),
        [line[:_MAX_LINE_LENGTH] for line in lines],
        bool(_FROM_A_PEER.search(summary)),
    )
