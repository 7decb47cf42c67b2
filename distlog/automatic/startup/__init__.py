"""This folder goes on the ranks' PYTHONPATH, so it holds nothing that they could import by mistake."""
