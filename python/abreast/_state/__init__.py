"""Finds, saves and fingerprints the state of a user's Python objects."""
