"""Methods that exist only to be compared with, in `evaluate`."""
