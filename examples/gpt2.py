"""Adds an architecture from a file of your own: GPT-2, from a folder or from GGUF.

python examples/gpt2.py "The capital of France is"
"""

import sys
from typing import Any, ClassVar, NamedTuple

import qcc
from qcc import llm
from qcc.llm import layers


class Positions(NamedTuple):
    """A block of its own: GPT-2 adds a learned vector for each position."""

    table: Any

    def __call__(self, x, step):
        return x + qcc.take(self.table, step.positions, 0)


@llm.register_architecture("gpt2", gguf="gpt2")
class Gpt2(llm.Architecture):
    folder_names: ClassVar = {
        "block_count": "n_layer", "context_length": "n_positions", "embedding_length": "n_embd",
        "attention.head_count": "n_head", "feed_forward_length": "n_inner",
        "attention.layer_norm_epsilon": "layer_norm_epsilon",
        "blk": "h", "token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f",
        "attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj",
    }  # fmt: skip
    defaults: ClassVar = {"tie_word_embeddings": True}

    def decoder(self, tensors):
        self.settings.only("activation_function", "gelu_new")
        self.settings.only("scale_attn_weights", True)
        self.settings.only("scale_attn_by_inverse_layer_idx", False)
        table = tensors.linear("token_embd", self.vocabulary, self.hidden_size)
        blocks = [
            Positions(tensors.array("position_embd", self.declared_context, self.hidden_size))
        ]
        for w in map(tensors.layer, range(self.layers)):
            blocks += self.attention(w), self.feed_forward(w)
        head = layers.Head(self.norm(tensors, "output_norm"), tensors.head(table))
        return llm.Decoder(layers.Embedding(table), blocks, head)

    def attention(self, w):
        size, heads = self.hidden_size, self.settings.size("attention.head_count")
        w.skip("attn.bias")  # the causal mask, which old files hold
        w.skip("attn.masked_bias")
        q, k, v = self.linear(w, "attn_qkv", 3 * size, size).split(size, size, size)
        return layers.Attention(
            layers.Project(self.norm(w, "attn_norm"), q, k, v, size // heads),
            layers.Attend(self.linear(w, "attn_output", size, size), (size // heads) ** -0.5),
            layers.KvCache(w.number, heads, size // heads),
        )

    def feed_forward(self, w):
        size = self.hidden_size
        width = self.settings.size("feed_forward_length", 4 * size)
        up, down = self.linear(w, "ffn_up", width, size), self.linear(w, "ffn_down", size, width)
        mlp = layers.Mlp(up, None, down, layers.ACTIVATIONS["gelu_new"])
        return layers.FeedForward(self.norm(w, "ffn_norm"), mlp)

    def linear(self, w, name, outputs, inputs):
        """A folder has these matrices transposed."""
        return (w.linear if self.is_gguf else w.transposed)(name, outputs, inputs)

    def norm(self, w, name):
        size, eps = self.hidden_size, self.settings.number("attention.layer_norm_epsilon")
        return layers.LayerNorm(w.array(name, size), w.bias(name, size), eps)


if __name__ == "__main__":
    prompt = " ".join(sys.argv[1:]) or "The capital of France is"
    model = llm.load("openai-community/gpt2", weights="Q8_0")
    print(prompt, *model.generate(prompt, max_tokens=24), sep="")
