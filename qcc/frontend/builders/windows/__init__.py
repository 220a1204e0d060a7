"""Builds the operators that slide a window over spatial axes."""
