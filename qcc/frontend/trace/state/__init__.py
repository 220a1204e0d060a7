"""The Python state that a traced function depends on, and guards that tell when it changes."""
