# HANDOVER: edge_fsdil.measure.doctor.device
from edge_fsdil.measure.doctor.device import *  # noqa: F403
