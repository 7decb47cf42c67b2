"""The one place where a value leaves its device."""

from typing import Any

import torch


class HostCopy:
    """A flat tensor's values, on their way to the host.

    On CUDA this costs one asynchronous copy into pinned memory and one event, and the values arrive when
    the stream gets there. Other accelerators have no such path here, and are read at once.
    """

    __slots__ = ("_in_flight", "values")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.values: list[Any] = []
        self._in_flight: tuple[torch.Tensor, torch.cuda.Event] | None = None
        if tensor.is_cuda:
            self._in_flight = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
            self._in_flight[1].record(torch.cuda.current_stream(tensor.device))
        else:
            try:
                self.values = tensor.tolist()
            except RuntimeError:  # torch 2.8, inside a transform such as `torch.func.grad`
                self.values = [value.item() for value in tensor]

    def arrived(self) -> bool:
        """Until this has returned True, only the training thread may call it.

        A CUDA call from another thread can break a graph capture, and even freeing pinned memory is one.
        """
        if self._in_flight and not torch.cuda.is_current_stream_capturing() and self._in_flight[1].query():
            self.values = self._in_flight[0].tolist()
            self._in_flight = None
        return self._in_flight is None
