"""Guesses at the next tokens, which one step then checks together. They change only the speed."""
