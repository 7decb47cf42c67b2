"""From the values that a training loop logs to totals and histograms that merge."""
