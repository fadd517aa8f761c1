"""The helpers that workers import too. It loads neither pytest nor h5py, which would slow them."""

import os

import numpy as np

CORES = sorted(os.sched_getaffinity(0))


def is_close(actual, expected, tolerance=1e-4, floor=1e-5):
    """Returns whether each value is within `tolerance` of its own expected size.

    A value near 0 is a difference of larger ones and has their rounding, so `floor` times the
    largest expected value is allowed too. No error may exceed `tolerance` times that value.
    """
    size = np.abs(expected)
    bound = np.minimum(tolerance * size + floor * size.max(), tolerance * size.max())
    return bool(np.all(np.abs(actual - expected) <= bound))


def assert_close(actual, expected, name="", **bounds):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, name
    assert is_close(actual, expected, **bounds), (
        f"{name} is off by up to {np.abs(actual - expected).max():.3g}, "
        f"and its largest value is {np.abs(expected).max():.3g}"
    )
