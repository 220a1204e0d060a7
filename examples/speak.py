"""Speaks a sentence into a WAV file, with a Piper voice as it is published.

python examples/speak.py speech.wav ["Any other sentence, which needs espeak-ng."]
"""

import json
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import qcc

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
USUAL = "həlˈəʊ. ðɪs vˈɔɪs wɒz kəmpˈaɪld fɔː jɔː kəmpjˈuːtə."  # noqa: RUF001
"""The phonemes of "Hello. This voice was compiled for your computer." """


def model_path():
    return hf_hub_download(*VOICE)


def settings():
    return json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_bytes())


def phoneme_ids(text=None):
    """A voice takes a start, an end, and a pause after each phoneme."""
    phonemes, voice = USUAL, settings()
    if text:
        command = "espeak-ng", "-q", "--ipa", "-v", voice["espeak"]["voice"], "--stdin"
        phonemes = " ".join(subprocess.check_output(command, input=text, encoding="utf-8").split())
    table = voice["phoneme_id_map"]
    spelled = "_".join(["^", *filter(table.__contains__, phonemes), "$"])
    return [number for phoneme in spelled for number in table[phoneme]]


def main(path="speech.wav", text=None):
    program, voice, ids = qcc.compile(model_path()), settings(), phoneme_ids(text)
    scales = [voice["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    samples = program([ids], [len(ids)], scales).ravel()  # pass seed= to get the same again
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with wave.open(path, "wb") as file:
        file.setparams((1, 2, rate := voice["audio"]["sample_rate"], 0, "NONE", ""))
        file.writeframes((np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes())
    print(f"{path}: {len(samples) / rate:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
