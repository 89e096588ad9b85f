"""From features to an answer. NumPy only: it knows no file, camera or engine."""
