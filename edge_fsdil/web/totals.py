# HANDOVER: edge_fsdil.web.history
from edge_fsdil.web.history import *  # noqa: F403
