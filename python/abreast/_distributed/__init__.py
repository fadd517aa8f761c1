"""Launches a script on every device, and provides its collectives and its file writes."""
