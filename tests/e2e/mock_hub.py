"""As much of the Hugging Face hub as a download needs, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40


class MockHub(ThreadingHTTPServer):
    """Serves each folder in `root` as the model mill/FOLDER. `env` points a process at it."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.downloads = []  # as FOLDER/FILE
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(root / ".home"),
            "HF_HUB_CACHE": str(root / ".home/hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        match self.path.partition("?")[0].strip("/").split("/"):
            case ["api", "models", "mill", model, "tree", *_]:
                self._reply(json.dumps(list(map(_entry, self._files(model)))).encode())
            case ["api", "models", "mill", model, *_]:
                siblings = [{"rfilename": file.name} for file in self._files(model)]
                info = {"id": f"mill/{model}", "sha": COMMIT, "siblings": siblings}
                self._reply(json.dumps(info).encode())
            case ["mill", model, "resolve", _, name]:
                if self.command == "GET":
                    self.server.downloads.append(f"{model}/{name}")
                self._reply((self.server.root / model / name).read_bytes())
            case _:
                self.send_error(404)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _files(self, model):
        return (self.server.root / model).iterdir()

    def _reply(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _entry(file):
    body = file.read_bytes()
    oid = hashlib.sha1(body).hexdigest()
    return {"type": "file", "path": file.name, "size": len(body), "oid": oid}
