"""A run record in, something to read out. Nothing here opens a file or imports torch."""
