"""The program that renders chat templates. It imports nothing else of qcc's, to start fast."""
