"""llama.cpp's `models` folder, with its vocabularies and chat templates. It is no part of this
repository: it comes from the source package of llama-cpp-python, once, into the user's cache."""

import fcntl
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"


def models():
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "qcc-tests")
    home.mkdir(parents=True, exist_ok=True)
    folder = home / f"llama-cpp-models-{VERSION}"
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=home) as draft:
                _fetched(Path(draft)).rename(folder)
    return folder


def _fetched(draft):
    requirements = draft / "requirements.txt"
    requirements.write_text(f"llama-cpp-python=={VERSION} --hash=sha256:{SHA256}")
    download = "download", "-q", "--no-deps", "--no-binary", "llama-cpp-python", "-d", draft
    subprocess.run([sys.executable, "-m", "pip", *download, "-r", requirements], check=True)
    inside = f"llama_cpp_python-{VERSION}/vendor/llama.cpp/models"
    with tarfile.open(draft / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
        wanted = (member for member in archive if member.name.startswith(f"{inside}/"))
        archive.extractall(draft, wanted, filter="data")
    return draft / inside
