"""Steps that many sequences share: their pages, their histories, and the scheduler."""
