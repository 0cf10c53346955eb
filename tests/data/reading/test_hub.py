"""Data sets by name, through the real libraries, from a stand-in for the hub on this machine."""

import gzip
import hashlib
import http.server
import json
import re
import socket
import threading
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pytest

from dragon_exp import UsageError
from tests.data.reading.samples import LINES, corpora, parquet, text_of

NAME, COMMIT, TOKEN = "owner/tales", "c" * 40, "hf_made_up"
JOINED = "\n\n".join(LINES)


class Hub(http.server.BaseHTTPRequestHandler):
    """One private data set, with the server's `files`. It cuts `drops` replies of data short."""

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        found = re.fullmatch(rf"(?:/api)?/datasets/{NAME}(?:/([\w-]+)/(\w+)/?(.*))?", path)
        if not found or self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        action, revision, name = found.groups()
        if revision not in (None, "main", "v1", COMMIT):
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        folders = {file.rpartition("/")[0] for file in files} - {""}
        entries = [{"type": "directory", "path": each, "oid": COMMIT} for each in folders]
        entries += [
            {"type": "file", "path": file, "oid": COMMIT, "size": len(content)}
            for file, content in files.items()
        ]
        if action in (None, "revision"):
            answer = {"id": NAME, "sha": COMMIT}
        elif action == "paths-info":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            answer = [each for each in entries if f"paths={each['path']}&" in f"{asked}&"]
        elif action == "tree" and name in {"", *folders}:
            is_deep = "recursive=true" in self.path.lower() and not name
            answer = [e for e in entries if is_deep or e["path"].rpartition("/")[0] == name]
        elif name in files:
            return self.send_file(name)
        else:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        self.reply(200, json.dumps(answer).encode(), {})

    do_HEAD = do_POST = do_GET

    def send_file(self, name):
        content = self.server.files[name]
        headers = {"ETag": hashlib.sha256(content).hexdigest()}
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            return self.reply(200, content, headers)
        is_cut = self.server.drops > 0
        self.server.drops -= is_cut
        self.reply(206, content[int(span[1]) : int(span[2]) + 1], headers, is_cut)

    def reply(self, status, body, headers, is_cut=False):
        self.send_response(status)
        for name, value in (
            headers | {"Content-Length": len(body), "X-Repo-Commit": COMMIT}
        ).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if is_cut else body)

    def log_message(self, *_):
        self.server.requests += 1


@pytest.fixture
def hub(monkeypatch, tmp_path):
    from datasets import config
    from huggingface_hub import HfFileSystem, constants
    from huggingface_hub.utils import _http

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files, server.drops, server.requests = {}, 0, 0
    url, others, look_up = f"http://127.0.0.1:{server.server_port}", [], socket.getaddrinfo

    def only_the_stand_in(host, port, *more, **options):
        if (host, port) != server.server_address:
            others.append(host)
            raise OSError(f"This test must not reach {host}")
        return look_up(host, port, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # The libraries read their environment when they are imported.
    settings = {
        config: {
            "HF_ENDPOINT": url,
            "HF_HUB_OFFLINE": False,
            "HF_DATASETS_CACHE": tmp_path / "datasets",
            "HF_UPDATE_DOWNLOAD_COUNTS": False,  # this and the next would ask other hosts
            "USE_PARQUET_EXPORT": False,
            "STREAMING_READ_RETRY_INTERVAL": 0,
            "STREAMING_READ_MAX_RETRIES": 2,
        },
        constants: {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
        },
        _http: {"time": SimpleNamespace(**vars(_http.time) | {"sleep": lambda seconds: None})},
    }
    for module, values in settings.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    with server:
        yield server
        server.shutdown()
    HfFileSystem.clear_instance_cache()
    assert others == []


JSON_LINES = "".join(json.dumps({"text": line}) + "\n" for line in LINES).encode()
CARD = b"---\nconfigs:\n- config_name: default\n  data_files: a.csv\n  sep: ':'\n---\n"
LAYOUTS = {
    "parquet": {"train-0.parquet": parquet(LINES[:9]), "train-1.parquet": parquet(LINES[9:])},
    "gzip": {"train.jsonl.gz": gzip.compress(JSON_LINES)},
    "zstd": {"train.jsonl.zst": pa.compress(JSON_LINES, "zstd", asbytes=True)},
    "csv": {"train.csv": "\n".join(["text", *LINES]).encode()},
    "text": {"train.txt": JOINED.encode()},
    "options in the card": {"README.md": CARD, "a.csv": "\n1:".join(["n:text", *LINES]).encode()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_dropped_connection_loses_and_repeats_nothing(hub, layout):
    # The hub's client tries 6 times, and then the datasets library starts it again.
    hub.files, hub.drops = LAYOUTS[layout], 8
    assert text_of(dataset=NAME) == JOINED and hub.drops == 0


def test_splits_are_fetched_once(hub):
    hub.files = {
        "data/train-00000-of-00001.parquet": parquet(LINES),
        "data/validation-00000-of-00001.parquet": parquet(["held", "out"]),
    }
    keys = {"dataset": NAME, "dataset_revision": "v1", "dataset_val_split": "validation"}
    for is_first in (True, False):
        hub.requests = 0
        assert [bytes(c.tokens).decode() for c in corpora(**keys)] == [JOINED, "held\n\nout"]
        assert (hub.requests > 0) == is_first


@pytest.mark.parametrize("layout", ["parquet", "gzip"])
def test_a_connection_that_stays_down_caches_nothing(hub, layout):
    hub.files, hub.drops = LAYOUTS[layout], 999
    with pytest.raises(UsageError, match=r"Cannot read .*Server Disconnected") as refusal:
        text_of(dataset=NAME, cache_dir="cache")
    assert "suffix" not in str(refusal.value) and not list(Path("cache").rglob("meta.json"))
    hub.drops = 0
    assert text_of(dataset=NAME, cache_dir="cache") == JOINED


def test_refusals(hub):
    hub.files = LAYOUTS["csv"]
    with pytest.raises(UsageError, match="'owner/tails' doesn't exist"):
        text_of(dataset="owner/tails")
    with pytest.raises(UsageError, match="Revision 'v2' doesn't exist"):
        text_of(dataset=NAME, dataset_revision="v2")
    with pytest.raises(UsageError, match="has no split test"):
        text_of(dataset=NAME, dataset_split="test")
