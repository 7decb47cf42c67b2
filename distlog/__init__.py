"""Logging for torch.distributed: every rank logs, rank 0 writes, and the slow rank is named."""

import lazy_loader

from distlog import pickle_aliases

__version__ = "0.2.0"

# The public names are listed in __init__.pyi. Each is imported on first use, so that reading a run and
# the command line do not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

pickle_aliases.register()
