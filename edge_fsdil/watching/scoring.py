# HANDOVER: edge_fsdil.site.scoring
from edge_fsdil.site.scoring import *  # noqa: F403
