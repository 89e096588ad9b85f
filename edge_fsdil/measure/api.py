# HANDOVER: edge_fsdil.measure.evaluate.api
from edge_fsdil.measure.evaluate.api import *  # noqa: F403
