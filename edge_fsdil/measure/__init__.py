"""Three jobs, each in its folder: `evaluate`, `bench` and `doctor`."""
