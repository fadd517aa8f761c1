"""Runs the loop of another library's trainer, which believes that it has one device."""
