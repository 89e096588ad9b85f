"""The frame loop and the table of states."""
