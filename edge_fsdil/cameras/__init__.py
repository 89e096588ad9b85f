"""Live sources, and following one that moves."""
