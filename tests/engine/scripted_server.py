"""Stands in for an SGLang server that misbehaves on cue.

`faults.json`, in the model's folder, lists one {route: fault} for each launch; later launches behave.
Every request is appended to `requests.log` there, and its variables are in `environment.json`.
"""

import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def value_of(flag):
    return sys.argv[sys.argv.index(flag) + 1]


folder, port = Path(value_of("--model-path")), int(value_of("--port"))
script = json.loads((folder / "faults.json").read_text())
faults = script.pop(0) if script else {}
(folder / "faults.json").write_text(json.dumps(script))


def misbehave(fault):
    if fault == "exit":
        print("RuntimeError: scripted crash", flush=True)
        os._exit(3)
    if fault == "hang":
        time.sleep(600)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        route = self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        with (folder / "requests.log").open("a") as log:
            log.write(json.dumps([f"http://127.0.0.1:{port}", route, body]) + "\n")
        fault = faults.get(route, 200)
        misbehave(fault)
        reply = json.dumps(
            {"tp_size": 1, "authorization": self.headers.get("Authorization"), "ranks": [{"checksums": {}}]}
        ).encode()
        self.send_response(fault)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST

    def log_message(self, *args):
        pass


# Like a scheduler, but in a session of its own, where ending the server's process group would miss it.
worker = subprocess.Popen(["sleep", "600"], start_new_session=True)
with (folder / "pids").open("a") as pids:
    pids.write(f"{os.getpid()} {worker.pid}\n")
(folder / "environment.json").write_text(json.dumps(dict(os.environ)))
misbehave(faults.get("start"))
ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
