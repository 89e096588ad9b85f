# HANDOVER: edge_fsdil.engines.hardware
from edge_fsdil.engines.hardware import *  # noqa: F403
