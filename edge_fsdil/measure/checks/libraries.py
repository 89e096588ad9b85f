# HANDOVER: edge_fsdil.measure.doctor.libraries
from edge_fsdil.measure.doctor.libraries import *  # noqa: F403

if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))  # noqa: F405
