"""Files, folders, tables and videos, and the one crop."""
