"""Where one rank's time goes, and what it uses of its machine."""
