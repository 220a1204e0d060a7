"""A small random model with any chat template, and a way to put words in its mouth."""

import numpy as np
import tokenizers

from qcc import llm
from qcc.llm.sampling import Sampler
from tests.support import checkpoints

CONFIG = checkpoints.SMALL | checkpoints.ARCHITECTURES["llama3"] | {"max_position_embeddings": 8192}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
END = 1


def write_model(folder):
    checkpoints.write_folder(folder, CONFIG, dict(checkpoints.random_tensors(CONFIG)))
    checkpoints.write_tokenizer(folder)
    return folder


def with_template(model, template=CHATML, tags=()):
    """Returns the model with a tokenizer of bytes, and these special tokens."""
    letters = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({t: n for n, t in enumerate(letters)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens([*letters[:2], *tags])
    tokenizer = llm.Tokenizer(lambda: inner, template, {"bos_token": "<s>", "eos_token": "</s>"})
    return llm.Model(model.program, model.config, tokenizer, model.context)


def says(model, monkeypatch, text):
    """Makes each answer this text, as far as a grammar allows it, and then the likeliest."""
    script = [*model.tokenizer.encode(text, add_special=False), END]

    def scripted(sampler, logits, ahead=0):
        token = script[min(sampler._place + ahead, len(script) - 1)]
        return token if np.isfinite(logits[token]) else int(logits.argmax())

    monkeypatch.setattr(Sampler, "__call__", scripted)
