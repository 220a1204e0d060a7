"""Small tokenizers with control tokens, as folders and as GGUF files that have no tensors."""

import json

import gguf
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from tests.support.checkpoints import write_tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
PIECES = [*"▁<>/|_abehilorstu", "▁a", "er", "us", "user", "▁user", "hi", "▁hi", "</", "s>"]


def write_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def byte_level_folder(folder, template=CHATML, special=("<|im_start|>", "<|im_end|>"), plain=()):
    """`plain` are added tokens that are not special."""
    made = write_tokenizer(folder, template)
    made.add_special_tokens(list(special))
    made.add_tokens(list(plain))
    made.save(str(folder / "tokenizer.json"))
    own = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    return write_json(folder, tokenizer_config=own, config={"model_type": "llama"})


def pieces_folder(folder, template, scheme=None, **settings):
    """As Llama 2's, but here the merges lead to `</s>` too. No scheme is SentencePiece's way."""
    tokens = ["<unk>", "<s>", "</s>", *BYTES, *PIECES]
    merges = [
        (text[:at], text[at:])
        for text in [*PIECES, "</s>"]
        for at in range(1, len(text))
        if text[:at] in PIECES and text[at:] in PIECES
    ]
    vocabulary = {text: number for number, text in enumerate(tokens)}
    model = models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    made = tokenizers.Tokenizer(model)
    if scheme:
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        made.normalizer = normalizers.Sequence(steps)
    made.add_special_tokens(tokens[:3])
    made.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    made.save(str(folder / "tokenizer.json"))
    own = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template, **settings}
    return write_json(folder, tokenizer_config=own, config={"model_type": "llama"})


def pieces_gguf(path, extra=None, settings=None):
    """Returns the tokens. `extra` gives more of them, each with its kind."""
    kinds = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL} | dict.fromkeys(BYTES, BYTE)
    kinds |= dict.fromkeys(PIECES, NORMAL) | (extra or {})
    return write_vocabulary(path, kinds, {"tokenizer.ggml.model": "llama"} | (settings or {}))


def write_vocabulary(path, kinds, settings):
    """A setting whose name ends in `_token_id` is given as the token's text."""
    tokens, writer = list(kinds), gguf.GGUFWriter(path, "llama")
    writer.add_token_list(tokens)
    writer.add_token_types(list(kinds.values()))
    for name, given in settings.items():
        value = tokens.index(given) if name.endswith("_token_id") else given
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return tokens
