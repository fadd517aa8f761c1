"""Implements fit(), evaluate(), predict() and plan(), and the worker that they start."""
