# HANDOVER: edge_fsdil.cameras.hubs
from edge_fsdil.cameras.hubs import *  # noqa: F403
