# HANDOVER: edge_fsdil.workbench.answering
from edge_fsdil.workbench.answering import *  # noqa: F403
