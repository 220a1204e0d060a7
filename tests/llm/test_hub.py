"""Names on the hub, against a local stand-in that speaks its protocol."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

import qcc
from qcc import llm
from qcc.llm.checkpoints import open_checkpoint
from tests.llm.reading import layers_of
from tests.llm.test_adapters import lora, write_adapter
from tests.support import checkpoints as made


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *given):
        pass

    def do_GET(self):
        words = [unquote(word) for word in urlsplit(self.path).path.split("/")[1:]]
        is_api = words[0] == "api"
        owner, name, *rest = words[2 * is_api :]
        revisions = self.server.repositories.get(f"{owner}/{name}")
        if revisions is None:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        commits = {hashlib.sha1(key.encode()).hexdigest(): key for key in revisions}
        revision = commits.get(asked := (rest[1:] or ["main"])[0], asked)
        if revision not in revisions:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files, commit = revisions[revision], hashlib.sha1(revision.encode()).hexdigest()
        if is_api:
            return self.answer(200, {}, json.dumps(self.listing(rest, files, commit)).encode())
        if name == "gated":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        content = files[file := "/".join(rest[2:])]
        self.server.downloads += [file] * (self.command == "GET")
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        self.answer(200, headers, content)

    do_HEAD = do_GET

    def listing(self, rest, files, commit):
        if rest[:1] != ["tree"]:
            return {"id": "a/b", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))


@pytest.fixture
def hub(here, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.repositories, server.downloads = {}, []
    address = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(here / "hub"))
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", huggingface_hub.HfApi().list_repo_files)
    yield server
    server.shutdown()
    server.server_close()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".gguf"}


@pytest.fixture
def ggufs(hub, file, config, tensors, here):
    made.write_gguf(here / "m-F32.gguf", config, tensors, split_max_tensors=16)
    split = {f"F32/{path.name}": path.read_bytes() for path in here.glob("m-F32*")}
    names = "m-Q4_0.gguf", "m-Q4_K_M.gguf", "m-UD-Q2_K.gguf", "mmproj-F32.gguf"
    hub.repositories["a/b"] = {
        "main": dict.fromkeys(names, file.read_bytes()) | split | {"config.json": b"{}"},
        "v2": {"new.Q4_0.gguf": file.read_bytes(), "README.md": b""},
    }


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a/b:Q4_K_M", "m-Q4_K_M.gguf"), ("a/b:q4_0", "m-Q4_0.gguf"),
        ("a/b:UD-Q2_K", "m-UD-Q2_K.gguf"), ("a/b/m-Q4_0.gguf", "m-Q4_0.gguf"),
        ("hf.co/a/b:Q4_0", "m-Q4_0.gguf"), ("a/b:Q4_0@v2", "new.Q4_0.gguf"),
        ("a/b@v2:Q4_0", "new.Q4_0.gguf"), ("a/b@v2/new.Q4_0.gguf", "new.Q4_0.gguf"),
        ("https://huggingface.co/a/b/blob/main/m-Q4_0.gguf", "m-Q4_0.gguf"),
        ("https://huggingface.co/a/b/resolve/v2/new.Q4_0.gguf?download=true", "new.Q4_0.gguf"),
    ],
)  # fmt: skip
def test_only_the_named_file_is_downloaded_and_only_once(source, expected, hub, ggufs):
    assert open_checkpoint(source).path.name == expected and hub.downloads == [expected]
    hub.repositories.clear()
    assert open_checkpoint(source).path.name == expected


@pytest.mark.parametrize("source", ["a/b@v2", "https://huggingface.co/a/b/tree/v2"])
def test_a_repository_of_one_file_needs_no_tag(source, hub, ggufs):
    for _ in range(2):
        assert open_checkpoint(source).path.name == "new.Q4_0.gguf"
        hub.repositories.clear()


def test_every_part_of_a_split_file_is_downloaded(hub, ggufs):
    assert len(layers_of("a/b:F32").blocks) == 4 and len(hub.downloads) == 2


@pytest.mark.parametrize("source", ["a/b", "a/b:Q8_0", "a/b/other.gguf"])
def test_the_choices_are_listed(source, hub, ggufs):
    with pytest.raises(qcc.Error, match="give one of these") as refusal:
        llm.load(source)
    assert str(refusal.value).split()[-4:] == [
        f"a/b:{tag}" for tag in ("F32", "Q4_0", "Q4_K_M", "Q2_K")
    ]
    assert hub.downloads == []


@pytest.mark.parametrize(
    "changes", [{"model_type": "mamba"}, {"quantization_config": {"quant_method": "hqq"}}]
)
def test_the_settings_are_read_before_any_weights(changes, hub, folder, config):
    settings = json.dumps(config | changes).encode()
    hub.repositories["a/b"] = {"main": contents(folder) | {"config.json": settings}}
    with pytest.raises(qcc.Error, match="is not supported"):
        llm.load("a/b")
    assert hub.downloads == ["config.json"]


def test_a_folder_comes_with_its_adapter_and_a_tokenizer_alone(hub, config, tensors, here, random):
    remote = made.write_folder(here / "remote", config, tensors)
    made.write_tokenizer(write_adapter(remote, lora(tensors, random, lambda _: 1)[0]))
    hub.repositories["a/b"] = {"main": contents(remote)}
    assert llm.load_tokenizer("a/b").encode("the")
    assert not any(name.endswith(".safetensors") for name in hub.downloads)
    assert layers_of("https://huggingface.co/a/b").blocks[0].project.q.lora


@pytest.mark.parametrize(
    ("source", "message"),
    [("a/gated", "is gated.*hf auth login"), ("a/none", "no such file"), ("a/b@v9", "v9")],
)
def test_what_the_hub_refuses(source, message, hub, folder):
    hub.repositories |= dict.fromkeys(["a/b", "a/gated"], {"main": contents(folder)})  # noqa: RUF024
    with pytest.raises(qcc.Error, match=message):
        llm.load(source)
