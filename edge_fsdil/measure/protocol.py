# HANDOVER: edge_fsdil.measure.evaluate.protocol
from edge_fsdil.measure.evaluate.protocol import *  # noqa: F403
