"""A picture as the square that an engine takes. An export has a copy of this file, so it imports nothing of ours."""

import functools
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

_HALVE_BOTH_FROM, _HALVE_ONE_FROM = 3.0, 4.2  # source pixels per output pixel; halving both axes is much quicker
_HALVING_BIAS = 1 / 8  # of a level, since each halving rounds its halves up

Array = NDArray[Any]
Corners = tuple[tuple[float, float], ...]  # in pixels, clockwise from the top left


def square(pixels: Array, size: int, corners: Corners | None = None) -> Array:
    """uint8 [height, width, …], or what lies between the corners, as [size, size, …], without aliasing.

    Classifiers hold what they learned from Pillow's bicubic resize, which takes ten times as long. What has to shrink
    is halved, smoothed with a short filter that is fitted to leave the same detail, and then sampled.
    """
    if corners is None and max(pixels.shape[:2]) <= size:
        return cv2.resize(pixels, (size, size), interpolation=cv2.INTER_CUBIC)
    halvings, filters, to_source = _plan(corners := corners or _whole(pixels), size)
    for across, down in halvings:
        pixels = cv2.resize(pixels, None, fx=1 / across, fy=1 / down, interpolation=cv2.INTER_LINEAR)
    bias = _HALVING_BIAS * len(halvings)
    pixels = cv2.sepFilter2D(pixels, -1, filters[0], filters[1], delta=-bias, borderType=cv2.BORDER_REFLECT)
    if corners == _whole(pixels):  # the same sampling, in half the time
        return cv2.resize(pixels, (size, size), interpolation=cv2.INTER_LINEAR)
    warp = cv2.warpAffine if len(to_source) == 2 else cv2.warpPerspective
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return warp(pixels, to_source, (size, size), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _whole(pixels: Array) -> Corners:
    height, width = pixels.shape[:2]
    return (0, 0), (width, 0), (width, height), (0, height)


@functools.lru_cache(maxsize=4096)
def _plan(corners: Corners, size: int) -> tuple[list[tuple[int, int]], list[Array], Array]:
    """The halvings, the filter of each axis, and the matrix from an output pixel to a smoothed one."""
    points = np.array(corners, float)
    top_left, top_right, bottom_right, bottom_left = points
    across = (top_right - top_left + bottom_right - bottom_left) / 2
    down = (bottom_left - top_left + bottom_right - top_right) / 2
    scales = np.hypot(across, down) / size  # along the source's x and y
    halvings, reduced = [], np.ones(2)
    while (left := scales / reduced).min() >= _HALVE_BOTH_FROM or left.max() >= _HALVE_ONE_FROM:
        step = np.where(left >= _HALVE_BOTH_FROM, 2, 1)
        halvings.append((int(step[0]), int(step[1])))
        reduced = reduced * step
    target = np.array([(0, 0), (size, 0), (size, size), (0, size)])
    # OpenCV counts from the centre of the first pixel, and corners count from its edge.
    matrix = cv2.getPerspectiveTransform((target - 0.5).astype(np.float32), (points / reduced - 0.5).astype(np.float32))
    is_affine = np.allclose(top_left + bottom_right, top_right + bottom_left)
    filters = [_smoothing(scale, block) for scale, block in zip(scales, reduced, strict=True)]
    return halvings, filters, matrix[:2] if is_affine else matrix


def _smoothing(scale: float, block: float) -> Array:
    """The taps that, between averaging blocks and linear sampling, pass each frequency as Pillow does."""
    frequencies = np.linspace(0.01, 0.5, 50)  # cycles per block

    def averaged(pixels: float) -> Array:
        return np.sinc(frequencies * pixels / block) / np.sinc(frequencies / block)

    stretched = frequencies * max(scale, 1) / block
    cubic = np.sinc(stretched) ** 3 * (3 * np.sinc(stretched) - 2 * np.cos(np.pi * stretched))
    wanted = averaged(max(scale // 2, 1)) * cubic
    given = averaged(block) * np.sinc(frequencies) ** 2
    offsets = np.arange(1, max(round(scale / block), 1) + 1)
    pairs = 2 * np.cos(2 * np.pi * np.outer(frequencies, offsets)) - 2  # [frequency, offset]; each sums to nothing
    weights = 1 / np.sqrt(frequencies)  # pictures hold more of the low ones
    sides = np.linalg.lstsq(pairs * (given * weights)[:, None], (wanted - given) * weights, rcond=None)[0]
    return np.concatenate([sides[::-1], [1 - 2 * sides.sum()], sides]).astype(np.float32)
