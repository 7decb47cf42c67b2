"""MessagePack, checked against the declared types on the way in. Nothing that is decoded can run code."""

from collections.abc import Callable
from typing import Any

import msgspec


def encode(value: object) -> bytes:
    try:
        return msgspec.msgpack.encode(value)
    except OverflowError:
        return msgspec.msgpack.encode(_spell_out_big_integers(msgspec.to_builtins(value)))


def decoder(expected: Any) -> Callable[[bytes], Any]:
    """A function that decodes `expected`, and raises ValueError on anything else."""
    # Lax mode reads back the integers that `encode` spelled out.
    return msgspec.msgpack.Decoder(expected, strict=False).decode


def _spell_out_big_integers(value: Any) -> Any:
    """MessagePack ends at 64 bits, which a count of FLOPs passes."""
    if isinstance(value, dict):
        return {key: _spell_out_big_integers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_out_big_integers(item) for item in value]
    return str(value) if isinstance(value, int) and abs(value) >= 2**63 else value
