"""Timings in, findings out. numpy only: no torch, clock or file. docs/diagnosis.md explains the method."""
