"""Implements abreast.Loop, for custom training loops."""
