"""What learning works with: shots in memory, their framing, the settings and the frozen towers."""
