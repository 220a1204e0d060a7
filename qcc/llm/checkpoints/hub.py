"""Finds a model on the Hugging Face hub, and downloads only what it needs."""

import re
from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from qcc.llm.checkpoints import adapter
from qcc.support import files
from qcc.support.errors import Error, InvalidValue, MissingFile, Unavailable
from qcc.support.extras import require

_REPOSITORY, _TAG = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)", r"(?::(?P<tag>\w[\w.-]*))?"
_SITE = r"(?:(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/|hf://(?:models/)?)"
_FILE = r"(?:/(?P<file>\w[\w./+-]*\.gguf))?"
_FORMS = [
    rf"{_SITE}{_REPOSITORY}/(?:tree|blob|resolve)/(?P<revision>[\w.%-]+){_FILE}/?(?:\?.*)?",
    rf"{_SITE}?{_REPOSITORY}@(?P<revision>\w[\w./-]*?){_FILE}{_TAG}",
    rf"{_SITE}?{_REPOSITORY}{_FILE}{_TAG}(?:@(?P<revision>\w[\w./-]*))?(?:/?(?:\?.*)?)",
]
_SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=\.\w+$)")
_SETTINGS, _TEXT_FILES = "config.json", ["*.json", "*.jinja"]


@dataclass(frozen=True)
class Name:
    repository: str
    revision: str | None = None
    file: str | None = None
    tag: str | None = None
    """The end of a GGUF file's name, such as Q4_K_M."""

    @staticmethod
    def parsed(source: str) -> "Name | None":
        matches = (re.fullmatch(form, source, re.ASCII | re.IGNORECASE) for form in _FORMS)
        found = next(filter(None, matches), None)
        if found is None or files.suffix(found["repository"]) == ".gguf":
            return None
        return Name(**{key: text and unquote(text) for key, text in found.groupdict().items()})


def fetched(name: Name, weights: bool, check: Callable[[Path], object]) -> Path:
    """Returns a model's place in the hub's cache. One that is there needs no network. `check` may
    refuse a folder that has only its settings, before any weights are downloaded."""
    require("llm", "models from the hub", "huggingface_hub")
    import huggingface_hub

    def snapshot(patterns: list[str], **options: Any) -> Path:
        download, revision = huggingface_hub.snapshot_download, name.revision
        return Path(
            download(name.repository, revision=revision, allow_patterns=patterns, **options)
        )

    held: list[str] = []
    with suppress(OSError, ValueError):
        folder = snapshot([], local_files_only=True)
        held = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        if found := _cached(folder, held, name, weights):
            return found
    with _explaining(name):
        try:
            listed = huggingface_hub.list_repo_files(name.repository, revision=name.revision)
        except Exception:  # a bare name then means the one GGUF model that is here
            if name.file or name.tag or len(_models(held)) != 1:
                raise
            return snapshot([], local_files_only=True) / _chosen(name, held)
        has_tensors = any(fnmatchcase(file, "model*.safetensors") for file in listed)
        if name.file or name.tag or (_models(listed) and not (has_tensors and _SETTINGS in listed)):
            file = _chosen(name, listed)
            return snapshot([_with_shards(file)]) / file
        if weights:
            check(snapshot([_SETTINGS]))
        return snapshot([*_TEXT_FILES, *["model*.safetensors", adapter.TENSORS] * weights])


@contextmanager
def _explaining(name: Name) -> Generator[None]:
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RevisionNotFoundError

    try:
        yield
    except Error:
        raise
    except Exception as error:  # its HTTP library has changed from release to release
        cause = error.__cause__ if isinstance(error.__cause__, HfHubHTTPError) else error
        if isinstance(cause, GatedRepoError):
            raise Unavailable(
                f"{name.repository} is gated: accept its terms at https://huggingface.co/"
                f"{name.repository}, and log in with `hf auth login`, or set HF_TOKEN"
            ) from None
        if isinstance(cause, RevisionNotFoundError):
            raise MissingFile(f"{name.repository} has no revision {name.revision!r}") from None
        is_unknown = isinstance(cause, HfHubHTTPError) and cause.response.status_code < 500
        first_line = next(iter(str(cause).strip().splitlines()), type(cause).__name__)
        advice = "; if it is private, log in with `hf auth login`" * is_unknown
        raise (MissingFile if is_unknown else Unavailable)(
            f"{name.repository}: no such file or folder, and the hub did not give it: "
            f"{first_line.rstrip('.')}{advice}"
        ) from None


def _models(listed: Iterable[str]) -> dict[str, str]:
    """Returns the first file of each GGUF model, by its name with no shard's number or ending."""
    found = (file for file in sorted(listed, reverse=True) if files.suffix(file) == ".gguf")
    stems = {_SHARD.sub("", file)[: -len(".gguf")]: file for file in found}
    return {stem: stems[stem] for stem in sorted(stems) if not re.search("mmproj|imatrix", stem)}


def _tags(stems: list[str]) -> list[str]:
    """Returns the last words of each name, as many as tell it from the others."""
    starts = [[0, *(gap.end() for gap in re.finditer(r"[-./]", stem))] for stem in stems]
    endings = [[stem[at:] for at in reversed(own)] for stem, own in zip(stems, starts, strict=True)]
    return [
        next((tag for tag in own if _tagged(stems, tag) == [stem]), stem)
        for stem, own in zip(stems, endings, strict=True)
    ]


def _tagged(stems: Iterable[str], tag: str) -> list[str]:
    return [stem for stem in stems if re.search(rf"(^|[-./]){re.escape(tag)}$", stem, re.I)]


def _chosen(name: Name, listed: list[str]) -> str:
    models = _models(listed)
    fitting = _tagged(models, name.tag) if name.tag else list(models)
    if name.file in listed or (not name.file and len(fitting) == 1):
        return name.file or models[fitting[0]]
    if not models:
        raise MissingFile(f"{name.repository} has no GGUF file")
    tags = zip(_tags(list(models)), models.values(), strict=True)
    choices = (
        f"{name.repository}/{file}" if "/" in t else f"{name.repository}:{t}" for t, file in tags
    )
    is_absent = name.file or not fitting
    problem = f"no {name.file or name.tag}" if is_absent else "several GGUF models"
    raise (MissingFile if is_absent else InvalidValue)(
        f"{name.repository} has {problem}; give one of these:\n  " + "\n  ".join(choices)
    )


def _with_shards(file: str) -> str:
    return _SHARD.sub(r"-*-of-\1", escape(file))


def _cached(folder: Path, held: list[str], name: Name, weights: bool) -> Path | None:
    """Returns what an earlier download has finished. Which GGUF file a bare name means depends on
    those that the hub has."""
    if name.file or name.tag:
        models = _models(held)
        fitting = [name.file] if name.file else [models[s] for s in _tagged(models, name.tag or "")]
        is_whole = len(fitting) == 1 and _has_all(folder, _with_shards(fitting[0]))
        return folder / fitting[0] if is_whole else None
    needed = [_SETTINGS, "model*.safetensors" if weights else "tokenizer.json"]
    needed += [adapter.TENSORS] * (weights and (folder / adapter.SETTINGS).exists())
    return folder if all(_has_all(folder, pattern) for pattern in needed) else None


def _has_all(folder: Path, pattern: str) -> bool:
    """A shard's name says how many there are."""
    found = list(folder.glob(pattern))
    count = _SHARD.search(found[0].name) if found else None
    return len(found) >= (int(count[1]) if count else 1)
