"""Rank 0: puts the ranks' steps together in order, and feeds the diagnosis and the sinks."""
