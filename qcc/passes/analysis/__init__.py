"""What passes ask about the IR, and helpers that build it. Nothing here is a pass."""
