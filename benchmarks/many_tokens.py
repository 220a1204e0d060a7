"""Many tokens in each step of a language model: rows, batches, drafts and long contexts.

    LLAMA_CPP=FOLDER python -m benchmarks --only batches

The folder holds `llama-batched-bench` and `llama-quantize`.
"""

import json
import os
import time
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.language_models import THREADS, has_peer, output, random_tokens, reading_rate
from benchmarks.model_files import model_file
from benchmarks.tables import label, with_mean
from benchmarks.timing import race
from qcc import llm
from qcc.llm.layers.kv_cache import PAGE
from qcc.llm.sampling import Sampler

TYPES = "Q4_0", "Q4_K_M"
SEQUENCES, PROMPT, ANSWER, DEPTH, ROUNDS = 8, 32, 32, 8000, 3
QUESTIONS = {
    "Prose": [
        "Explain why the sky is blue, and why sunsets are red.",
        "Write a short story about a lighthouse keeper.",
        "What should I think about before adopting a dog?",
    ],
    "Code": [
        "Write a Python function that merges two sorted lists, with a docstring and tests.",
        "Write a C function that reverses a linked list.",
        "Write a JavaScript class for a queue with a maximum size.",
    ],
}
SAMPLINGS = {
    "Greedy": {},
    "A temperature": {"temperature": 0.8},
    "Top-p": {"temperature": 0.8, "top_p": 0.95},
    "Top-k, top-p, min-p and a penalty": {
        "temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.1,
    },
}  # fmt: skip


def _step(session, tokens):
    """Gives the logits of every row, as checking a draft needs."""
    session.feed(tokens, all_logits=True)
    session.rewind(session.length - len(tokens))


def _rows(model):
    session = model.session()
    session.feed(random_tokens(PROMPT))
    seconds = race({rows: partial(_step, session, random_tokens(rows)) for rows in (1, 2, 4, 8)})
    return {"one_ms": seconds[1] * 1e3} | {f"rows{n}": seconds[n] / seconds[1] for n in (2, 4, 8)}


def _batch_rate(model, count):
    sessions = [model.session() for _ in range(count)]
    model.feed_many(sessions, random_tokens(count, PROMPT))
    started = time.perf_counter()
    for tokens in random_tokens(ANSWER, count, 1):
        model.feed_many(sessions, tokens)
    return count * ANSWER / (time.perf_counter() - started)


def _their_batch_rate(path):
    """Returns llama.cpp's best, over flash attention and repacking on and off, and the rounds."""
    command = [Path(os.environ["LLAMA_CPP"], "llama-batched-bench"), "-m", path, "-t", THREADS]
    command += "-c", 2048, "-npp", PROMPT, "-ntg", ANSWER, "--output-format", "jsonl"
    command += "-npl", ",".join([str(SEQUENCES)] * ROUNDS)
    settings = product(("on", "off"), ("--repack", "--no-repack"))
    lines = "".join(output(*command, "-fa", *own) for own in settings).splitlines()
    return max(json.loads(line)["speed_tg"] for line in lines if line.startswith("{"))


def _batches(type_):
    model = llm.load(path := model_file("Llama-1B", type_), threads=THREADS)
    rounds = [[_batch_rate(model, count) for count in (1, SEQUENCES)] for _ in range(ROUNDS)]
    (one, eight), theirs = np.max(rounds, 0).tolist(), _their_batch_rate(path)
    rates = {"eight": eight, "eight_peer": theirs, "eight_speedup": eight / theirs}
    return {"case": label("Llama-1B", type_), "over_one": eight / one} | _rows(model) | rates


def _answers(model, questions, guess):
    """Returns the texts, and their tokens, steps and seconds in all."""
    noted = [llm.Statistics() for _ in questions]
    chats = [[{"role": "user", "content": question}] for question in questions]
    texts = [
        "".join(model.generate(chat, max_tokens=160, guess=guess, statistics=own))
        for chat, own in zip(chats, noted, strict=True)
    ]
    return texts, *np.sum([(own.tokens, own.steps, own.seconds) for own in noted], 0).tolist()


def _drafts():
    large, small = model_file("SmolLM2-1.7B", "Q4_0"), model_file("SmolLM2-135M", "Q8_0")
    model = llm.load(large, draft=small, threads=THREADS)
    for kind, questions in QUESTIONS.items():
        runs = [_answers(model, questions, guess) for guess in (False, True) * 2]
        assert all(run[0] == runs[0][0] for run in runs), "a draft changed the text"
        plain, drafted = (max(run[1] / run[3] for run in runs[n::2]) for n in (0, 1))
        rates = {"plain": plain, "drafted": drafted, "speedup": drafted / plain}
        yield {"case": kind, "per_step": runs[-1][1] / runs[-1][2]} | rates


def _token_bytes(model):
    return sum(array[0].nbytes for array in model.scheduler.device.arrays.values()) / PAGE


def _long_context(type_, cache):
    model = llm.load(path := model_file("Llama-1B", type_), cache=cache, threads=THREADS)
    session, rates = model.session(), []
    for part in np.array_split(random_tokens(DEPTH), DEPTH // 500):
        started = time.perf_counter()
        session.feed(part)
        rates.append(len(part) / (time.perf_counter() - started))
    size = int(path.stat().st_size + DEPTH * _token_bytes(model))
    seconds = race({"step": partial(_step, session, [0])})["step"]
    row = {"case": label("Llama-1B", type_, cache), "first": rates[0], "middle": rates[7]}
    return row | {"decoding": 1 / seconds, "share": size / seconds / reading_rate(size)}


def _sampling():
    logits = 3 * np.random.default_rng(0).standard_normal(250_000, "f4")
    for name, options in SAMPLINGS.items():
        sampler = Sampler(len(logits), seed=0, **options)
        sampler.start(random_tokens(500))

        def sample(sampler=sampler):
            for _ in range(100):
                sampler.accept(sampler(logits))

        yield {"case": name, "us": race({name: sample})[name] * 1e4}


def report():
    if has_peer():
        yield "batches", list(map(_batches, TYPES))
        yield "drafts", with_mean(list(_drafts()), "speedup")
        cases = ("Q4_0", "int16"), ("Q4_K_M", "int16"), ("Q4_0", "int8")
        yield "long", [_long_context(*case) for case in cases]
        yield "sampling", list(_sampling())
