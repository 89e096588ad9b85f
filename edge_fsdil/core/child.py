# HANDOVER: edge_fsdil.core.process
from edge_fsdil.core.process import *  # noqa: F403
