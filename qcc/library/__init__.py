"""Operators and methods that are written in the graph language or the tile language.

Tiles here differ from a user's in one way. A size may be an index, such as
`tile.minimum(length - start, 128)`, and in return no tile may overhang its tensor.
"""
