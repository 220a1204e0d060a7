"""Loads compiled objects and calls them. It needs neither xDSL nor any pass."""
