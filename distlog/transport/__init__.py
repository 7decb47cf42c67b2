"""The only code that talks to other ranks. Bytes in, bytes out."""
