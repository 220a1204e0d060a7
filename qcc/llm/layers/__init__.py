"""The layers that architectures are made of, in the graph language.

Each is a named tuple of its weights and settings, so a model is a tree of them, and `qcc.layer`
takes any as an argument. A *block* is one that is called as `block(x, step)`, on the residual
stream. Any named tuple with such a method is a block too.
"""

from qcc.llm.layers.attention import Attend, Attention, Project
from qcc.llm.layers.basic import Chain, Embedding, Head, Join, LayerNorm, Linear, Residual, RmsNorm
from qcc.llm.layers.feed_forward import ACTIVATIONS, Experts, FeedForward, Mlp, Router, Sum
from qcc.llm.layers.kv_cache import KvCache
from qcc.llm.layers.latent_attention import LatentAttend, LatentAttention, LatentProject
from qcc.llm.layers.recurrent import Convolution, GatedDeltaNet, Mamba2, Mixing, ShortConvolution
from qcc.llm.layers.step import State, Step

__all__ = [
    "ACTIVATIONS", "Attend", "Attention", "Chain", "Convolution", "Embedding", "Experts",
    "FeedForward", "GatedDeltaNet", "Head", "Join", "KvCache", "LatentAttend", "LatentAttention",
    "LatentProject", "LayerNorm", "Linear", "Mamba2", "Mixing", "Mlp", "Project", "Residual",
    "RmsNorm", "Router", "ShortConvolution", "State", "Step", "Sum",
]  # fmt: skip
