# HANDOVER: edge_fsdil.learning.report
from edge_fsdil.learning.report import *  # noqa: F403
