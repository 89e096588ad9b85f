# HANDOVER: edge_fsdil.head.novelty
from edge_fsdil.head.novelty import *  # noqa: F403
