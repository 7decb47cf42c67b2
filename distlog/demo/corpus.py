"""Text that every machine has: the source of Python's standard library."""

import sysconfig
from pathlib import Path

import torch
from torch.utils.data import Dataset

CONTEXT = 64
_VALIDATION_WINDOWS = 101  # odd, so that ranks get unequal shares, as they do in real jobs


class Windows(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Each sample is a run of bytes, and for each of them the byte that follows."""

    def __init__(self, windows: torch.Tensor) -> None:
        self._windows = windows

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        window = self._windows[index].long()
        return window[:-1], window[1:]


def load_corpus() -> tuple[Windows, Windows]:
    """Training and validation sets that share no text, the same on every rank."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(path.read_bytes() for path in files), dtype=torch.uint8)
    windows = text.unfold(0, CONTEXT + 1, CONTEXT + 1)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    return Windows(windows[_VALIDATION_WINDOWS:]), Windows(windows[:_VALIDATION_WINDOWS])
