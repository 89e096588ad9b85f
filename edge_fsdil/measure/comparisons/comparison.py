# HANDOVER: edge_fsdil.measure.evaluate.comparison
from edge_fsdil.measure.evaluate.comparison import *  # noqa: F403
