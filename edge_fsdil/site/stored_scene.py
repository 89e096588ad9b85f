# HANDOVER: edge_fsdil.cameras.scene
from edge_fsdil.cameras.scene import *  # noqa: F403
