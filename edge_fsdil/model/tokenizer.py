"""Class names as the text tower's tokens."""

import runpy
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from edge_fsdil.model.backbone import TextTowerShape

TEXT_PREFIX = "a photo of a"


def tokenize(tower: TextTowerShape, texts: list[str]) -> list[list[int]]:
    """Each text's tokens after the prefix, through the end token, and never cut short."""
    rows = _tokenizer(tower.tokenizer)(texts, context_length=tower.context_length + 1).tolist()
    return [row[len(tower.prefix_tokens) : row.index(tower.end_token) + 1] for row in rows]


@cache
def _tokenizer(model_name: str | None) -> Any:
    if model_name is not None:
        import open_clip

        return open_clip.get_tokenizer(model_name)
    # That one file stands alone. The package around it takes seconds to import, and fails beside a wrong torchvision.
    package = find_spec("open_clip")
    assert package and package.origin
    return runpy.run_path(str(Path(package.origin).with_name("tokenizer.py")))["SimpleTokenizer"]()
