"""Reads a checkpoint's layers, with nothing compiled."""

from qcc.llm.checkpoints import open_checkpoint
from qcc.llm.rounding import checked_format, with_weights


def layers_of(source, weights=None):
    model, architecture = open_checkpoint(source).decoder()
    return with_weights(model, checked_format(weights), "exact", architecture.layers)
