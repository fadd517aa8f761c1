"""Adapts the engine's sharded tensors to Python."""
