"""Semantic search with all-MiniLM-L6-v2, compiled from its published ONNX file, unedited.

The model (Apache 2.0, by the Sentence Transformers project) is a 23 MB download from Hugging Face.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import qcc

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The ferry left the harbour at dawn.",
    "Bread rises because yeast turns sugar into gas.",
    "She tuned the violin twice before the concert began.",
    "Rain is expected tomorrow in the north, with clear skies further south.",
    "Quantized models keep their weights as small integers.",
]


def model_path(name="model_quantized"):
    return hf_hub_download(REPOSITORY, f"onnx/{name}.onnx")


def tokens(sentences):
    """The model's inputs."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(sentences)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(e, key) for e in encoded]) for name, key in fields.items()}


def embed(program, sentences):
    inputs = tokens(sentences)
    sums = (program(**inputs) * inputs["attention_mask"][..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main():
    # With a scale for each token, a sentence's embedding does not depend on the others'.
    program = qcc.compile(model_path(), activation_scales="per_token")
    query = " ".join(sys.argv[1:]) or "What will the weather be like?"
    scores = embed(program, SENTENCES) @ embed(program, [query])[0]
    print(query)
    for number in np.argsort(-scores):
        print(f"{scores[number]:6.2f}  {SENTENCES[number]}")


if __name__ == "__main__":
    main()
