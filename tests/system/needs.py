import os
import shutil

import pytest


def need(*programs, root=False):
    """Skip the test unless it has all of these."""
    if root and os.geteuid() != 0:
        pytest.skip("needs root")
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")
