"""Patches averaged in overlapping windows of 2 × 2, which quietens them."""

import math

import numpy as np

from edge_fsdil.core.arrays import Array, Tensor


def windows_of(patches: Tensor) -> Tensor:
    """[pictures, patches, channels] → [pictures, windows, channels]"""
    side, channels = math.isqrt(patches.shape[1]), patches.shape[2]
    if side == 1:
        return patches
    grid = patches.reshape(-1, side, side, channels)
    grid = grid[:, 1:] + grid[:, :-1]
    return ((grid[:, :, 1:] + grid[:, :, :-1]) / 4).reshape(-1, (side - 1) ** 2, channels)


def around_patches(values: Array, side: int) -> Array:
    """[windows] → [side, side]: for each patch, the mean of the windows that hold it."""
    if side == 1:
        return values.reshape(1, 1)
    grid = np.pad(values.reshape(side - 1, side - 1), 1, "edge")
    means: Array = windows_of(grid.reshape(1, -1, 1)).reshape(side, side)
    return means


def mean_and_covariance(windows: Array) -> tuple[Array, Array]:
    """With no note of where any of them lay."""
    rows = windows.reshape(-1, windows.shape[-1])
    deviations = rows - (mean := rows.mean(axis=0))
    return mean, deviations.T @ deviations / len(rows)
