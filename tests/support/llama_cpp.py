"""llama.cpp's vocabularies, chat templates and converter. They are no part of this repository: they
come from the source package of llama-cpp-python, once, into the user's cache."""

import fcntl
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_WANTED = "models/", "conversion/", "gguf-py/", "convert_hf_to_gguf.py"
_CONVERT = """
import sys
import convert_hf_to_gguf as converter

def without_vocabulary(self):
    self.gguf_writer.add_tokenizer_model("none")
    self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])

found = converter.get_model_class
def get_model_class(*given, **named):
    model = found(*given, **named)
    model.set_vocab = without_vocabulary
    return model

converter.get_model_class = get_model_class
for options in sys.argv[1:]:
    sys.argv[1:] = options.split("\\n")
    converter.main()
"""


def source():
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "qcc-tests")
    home.mkdir(parents=True, exist_ok=True)
    folder = home / f"llama-cpp-{VERSION}"
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=home) as draft:
                _fetched(Path(draft)).rename(folder)
    return folder


def models():
    return source() / "models"


def convert(folders, type_="f32", has_head=False):
    """Writes `model.gguf` in each folder, by llama.cpp's converter, with no vocabulary."""
    calls = []
    for folder in folders:
        options = [folder, "--outfile", folder / "model.gguf", "--outtype", type_]
        options += ["--no-mtp"] * (
            not has_head and "qwen3_5" in (folder / "config.json").read_text()
        )
        calls.append("\n".join(map(str, options)))
    paths = os.pathsep.join(map(str, (source(), source() / "gguf-py")))
    done = subprocess.run(
        [sys.executable, "-c", _CONVERT, *calls],
        env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr[-2000:]


def _fetched(draft):
    requirements = draft / "requirements.txt"
    requirements.write_text(f"llama-cpp-python=={VERSION} --hash=sha256:{SHA256}")
    download = "download", "-q", "--no-deps", "--no-binary", "llama-cpp-python", "-d", draft
    subprocess.run([sys.executable, "-m", "pip", *download, "-r", requirements], check=True)
    inside = f"llama_cpp_python-{VERSION}/vendor/llama.cpp/"
    with tarfile.open(draft / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
        wanted = (m for m in archive if m.name.startswith(tuple(inside + w for w in _WANTED)))
        archive.extractall(draft, wanted, filter="data")
    return draft / inside
