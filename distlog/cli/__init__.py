"""The `distlog` command. Only `demo` imports torch."""
