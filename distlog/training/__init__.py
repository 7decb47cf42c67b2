"""Helpers for a training loop that involve no logging."""
