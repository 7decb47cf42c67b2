"""Fronts for training frameworks. Each module imports its framework, and this one imports none."""
