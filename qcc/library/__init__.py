"""Operators that are written in the tile language. `decompose` lowers them for the target.

Their tiles differ from a user's in one way. A size may be an index, such as
`tile.minimum(length - start, 128)`, and in return no tile may overhang its tensor.
"""
