"""Framing, errors and translation between protocols: pure code with no I/O."""
