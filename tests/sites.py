"""A site whose camera shows coloured bays side by side."""

import shutil

import av
import numpy as np
import tomlkit

from edge_fsdil.site.folder import SiteFolder
from pictures import picture

BAYS = {"left": [0, 0, 0.5, 1], "right": [[1, 1], [0.5, 0], [0.5, 1], [1, 0]]}  # a rectangle, and shuffled corners


def two_bays(names, domain="day", seed=0):
    return np.concatenate([picture(name, domain, seed) for name in names], axis=1)


def write_site(folder, source, home=None, camera=None, **settings):
    """Two views of the classifier "bays", which starts as a copy of `home`."""
    folder.mkdir(exist_ok=True)
    if home:
        shutil.copytree(home, folder / "bays")
    views = {name: {"camera": "yard", "classifier": "bays", "region": region} for name, region in BAYS.items()}
    cameras = {"yard": {"source": str(source), **(camera or {})}}
    (folder / "site.toml").write_text(tomlkit.dumps(settings | {"cameras": cameras, "views": views}))
    return folder


def editing(folder):
    return SiteFolder(folder, {}).editing()


def record(path, frames, fps=10):
    """Without loss, so that a still scene stays still."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream("ffv1", fps)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = "yuv444p"
        for pixels in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())
    return path
