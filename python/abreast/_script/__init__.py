"""Keeps a script's own variables in the checkpoints of its loop."""
