"""The meters and writers that research code passes around, under their usual names."""
