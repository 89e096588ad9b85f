"""`doctor`: checks of this device and its libraries. Each finding that is not fine names its cure."""

from edge_fsdil.measure.doctor.findings import Checks, Finding, examine  # noqa: F401  # HANDOVER
