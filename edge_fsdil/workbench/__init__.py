"""What answering and learning work with: the framing, shots in memory, the towers, and the rule for a label."""
