"""A camera classifier that keeps learning on the device, and stores no pictures."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from edge_fsdil.engines.hardware import cpu_count

# Read when NumPy and PyTorch load. They know no container's share, and NumPy's threads would spin after each use.
if (_share := cpu_count()) < (os.cpu_count() or 1):
    os.environ.setdefault("OMP_NUM_THREADS", str(_share))
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

from edge_fsdil.answering import Prediction
from edge_fsdil.api import Classifier, Site
from edge_fsdil.classifier.classifier import Correction, CorrectionInfo, VersionInfo
from edge_fsdil.classifier.explanation import Explanation
from edge_fsdil.classifier.export import Exported
from edge_fsdil.classifier.lesson import LearnResult
from edge_fsdil.classifier.transfer import Merged
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.engines.encoder import Runtime
from edge_fsdil.learning.report import Score
from edge_fsdil.site.status import SiteStatus, Status
from edge_fsdil.watching.states import Reading

if TYPE_CHECKING:
    from edge_fsdil.measure.evaluate.api import evaluate
    from edge_fsdil.measure.evaluate.comparison import Comparison

_LAZY = {"Comparison": "edge_fsdil.measure.evaluate.comparison", "evaluate": "edge_fsdil.measure.evaluate.api"}

__all__ = [
    "Classifier",
    "Comparison",
    "Correction",
    "CorrectionInfo",
    "EdgeFsdilError",
    "Explanation",
    "Exported",
    "LearnResult",
    "Merged",
    "Prediction",
    "Reading",
    "Runtime",
    "Score",
    "Site",
    "SiteStatus",
    "Status",
    "VersionInfo",
    "evaluate",
]


def __getattr__(name: str) -> Any:
    """These load PyTorch, which inference does without."""
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
