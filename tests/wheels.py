"""A meter's views: what a classifier might answer for one, and pictures of a display."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from edge_fsdil import Prediction
from edge_fsdil.head.head import UNLIKE
from photographs import taken_again

_NAMES = {**{digit: digit for digit in "0123456789"}, " ": "blank", "-": "minus"}


def answer(signs, untaught=(), confidence=0.98):
    """One sign is read clearly, two are a wheel between them, and "?" is hidden."""
    shares = {name: (1 - confidence) / 12 + confidence * (sign in signs) / len(signs) for sign, name in _NAMES.items()}
    best, reason = max(shares, key=shares.get), UNLIKE if signs == "?" else None
    return Prediction(None if reason else best, best, shares[best], 1, shares, None, None, reason, untaught)


def display(text, seed=0):
    image = Image.new("RGB", (60 * len(text), 90), "darkseagreen")
    for place, sign in enumerate(text):
        ImageDraw.Draw(image).text((60 * place + 30, 45), sign, "black", ImageFont.load_default(70), anchor="mm")
    return taken_again(np.asarray(image), seed, noise=2)
