"""From labelled pictures to the next version."""
