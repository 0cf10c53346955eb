"""A stand-in for W&B's server on loopback, for the real client to talk to.

Each `on_NAME` answers the GraphQL operation of that name. The refusals are worded as users of W&B
have reported them.
"""

import base64
import gzip
import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "0123456789abcdef" * 2 + "01234567"
ENTITY = "someone"


class Refusal(Exception):
    """An HTTP status and a message."""


@dataclass
class ServerRun:
    about: dict = field(default_factory=dict)  # the latest of each variable of upsertBucket
    lines: dict = field(default_factory=dict)  # of each streamed file
    files: dict = field(default_factory=dict)  # uploads, by name
    exit_codes: list = field(default_factory=list)

    @property
    def rows(self):
        return [json.loads(line) for line in self.lines.get("wandb-history.jsonl", [])]

    @property
    def summary(self):
        return json.loads(self.lines.get("wandb-summary.json", ["{}"])[-1])

    @property
    def config(self):
        return {key: entry["value"] for key, entry in json.loads(self.about["config"]).items()}

    def stream(self, body):
        """A chunk is written at its offset, so a client that starts at 0 overwrites rows."""
        for name, chunk in body.get("files", {}).items():
            lines, start = self.lines.setdefault(name, []), chunk["offset"]
            lines[start : start + len(chunk["content"])] = chunk["content"]
        if body.get("complete"):
            self.exit_codes.append(body["exitcode"])


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.deleted, self.artifacts = {}, set(), []
        self.artifact_files = {}
        self.is_away, self.dropped = False, 0
        self.leaves_after = None  # so many rows of a run
        self.stops_runs = False  # as the Stop button does
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def come_back(self):
        self.leaves_after, self.is_away = None, False

    def delete(self, run_id):
        del self.runs[run_id]
        self.deleted.add(run_id)

    def answer(self, path, login, body):
        if path == "/graphql":
            if login != "Basic " + base64.b64encode(f"api:{KEY}".encode()).decode():
                raise Refusal(401, "user is not logged in")
            request = json.loads(body)
            name = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
            operation = getattr(self, f"on_{name}", None)
            return {"data": operation(request.get("variables") or {}) if operation else {}}
        if found := re.fullmatch(r"/files/[^/]+/[^/]+/([^/]+)/file_stream", path):
            self.run(found[1]).stream(json.loads(body))
            self.is_away = len(self.run(found[1]).rows) == self.leaves_after
            return {"stopped": self.stops_runs}
        elif found := re.fullmatch(r"/upload/([^/]+)/(.+)", path):
            self.run(found[1]).files[found[2]] = body
        elif path.startswith("/artifact/"):
            self.artifact_files[path.removeprefix("/artifact/")] = body
        return {}

    def run(self, run_id):
        if run_id not in self.runs:
            raise Refusal(404, f"run {run_id} not found")
        return self.runs[run_id]

    def on_Viewer(self, variables):
        user = {"id": "1", "entity": ENTITY, "username": ENTITY, "flags": "{}"}
        return {"viewer": user | {"teams": {"edges": []}}}

    def on_UpsertBucket(self, variables):
        run_id = variables["name"] or variables["id"]
        if run_id in self.deleted:
            raise Refusal(409, f"run {run_id} was previously created and deleted; try a new run id")
        if len(variables.get("groupName") or "") > 128:
            raise Refusal(400, "invalid parameters: 128 limit exceeded for GroupName")
        run = self.runs.setdefault(run_id, ServerRun())
        run.about |= {key: value for key, value in variables.items() if value is not None}
        about = run.about
        project = {"id": "1", "name": about["project"], "entity": {"id": "1", "name": ENTITY}}
        bucket = {"id": run_id, "name": run_id, "project": project}
        shown = {"displayName": about.get("displayName"), "sweepName": about.get("sweep")}
        return {"upsertBucket": {"bucket": bucket | shown | {"config": about.get("config")}}}

    def on_RunResumeStatus(self, variables):
        run = self.runs.get(variables["name"])
        if run is None:
            return {"model": {"bucket": None}}
        history, events = (run.lines.get(f"wandb-{k}.jsonl", []) for k in ("history", "events"))
        bucket = {
            "id": variables["name"],
            "name": variables["name"],
            "config": run.about["config"],
            "wandbConfig": json.dumps(run.config["_wandb"]),
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(history),
            "historyTail": json.dumps(history[-1:]),
            "eventsLineCount": len(events),
            "eventsTail": json.dumps(events[-1:]),
            "logLineCount": 0,
            "tags": run.about.get("tags", []),
        }
        return {"model": {"bucket": bucket}}

    def on_CreateRunFiles(self, variables):
        folder = f"{self.url}/upload/{variables['run']}"
        files = [{"name": name, "uploadUrl": f"{folder}/{name}"} for name in variables["files"]]
        return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}

    def on_ArtifactType(self, variables):
        return {"project": {"artifact": None}}

    def on_CreateArtifact(self, variables):
        self.artifacts.append(variables["input"] | {"state": "PENDING"})
        artifact = {"id": "1", "state": "PENDING", "artifactSequence": {"latestArtifact": None}}
        return {"createArtifact": {"artifact": artifact}}

    def on_CreateArtifactManifest(self, variables):
        file = {"id": "1", "uploadUrl": f"{self.url}/manifest", "uploadHeaders": []}
        return {"createArtifactManifest": {"artifactManifest": {"id": "1", "file": file}}}

    def on_CreateArtifactFiles(self, variables):
        urls = (f"{self.url}/artifact/{f['name']}" for f in variables["input"]["artifactFiles"])
        nodes = ({"uploadUrl": url, "uploadHeaders": [], "artifact": {"id": "1"}} for url in urls)
        return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}

    def on_CommitArtifact(self, variables):
        self.artifacts[-1]["state"] = "COMMITTED"
        return {"commitArtifact": {"artifact": {"id": "1", "digest": self.artifacts[-1]["digest"]}}}

    def on_ArtifactByID(self, variables):
        made = self.artifacts[-1]
        project = {"id": "1", "internalId": "1", "name": "p", "entity": {"name": ENTITY}}
        sequence = {"name": made["artifactCollectionName"], "project": project}
        empty = ("description", "metadata", "historyStep", "commitHash", "updatedAt")
        zero = ("versionIndex", "ttlDurationSeconds", "size", "fileCount")
        artifact = dict.fromkeys(empty) | dict.fromkeys(zero, 0)
        artifact |= {"id": "1", "state": made["state"], "digest": made["digest"], "tags": []}
        artifact |= {"artifactSequence": sequence, "artifactType": {"name": "model"}}
        return {"artifact": artifact | {"ttlIsInherited": True, "createdAt": "2020-01-01"}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        login = self.headers.get("Authorization")
        with self.server.lock:
            if self.server.is_away:  # the connection closes with no reply
                self.server.dropped += 1
                return
            try:
                status, reply = 200, self.server.answer(self.path, login, body)
            except Refusal as refusal:
                status, reply = refusal.args[0], {"errors": [{"message": refusal.args[1]}]}
        data = json.dumps(reply).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_PUT = do_POST

    def log_message(self, *_):
        pass
