"""A small, real training job in which one rank turns slow."""
