"""For `make run`: waits for its parent, the server, streams an answer, and says what to try."""

import json
import os
import shlex
import signal
import sys
import time

from headrace.cli import main
from headrace.client import Client, HeadraceError

QUESTION = "In two sentences, what is Paris known for?"
NEXT = """
The server is running; Ctrl-C stops it. In another terminal, try:
  .venv/bin/headrace chat{flag}
  .venv/bin/headrace generate{flag} "Write a haiku about rivers."
  .venv/bin/headrace bench{flag} --workload A
"""
OVER_HTTP = """\
Or point any OpenAI client at {url}/v1, or any Anthropic client at {url}:
  curl {url}{route} -H 'Content-Type: application/json' -d {body}
"""


def http_example(url: str, model: str, chats: bool) -> str:
    ask = "Write a haiku about rivers."
    prompt = {"messages": [{"role": "user", "content": ask}]} if chats else {"prompt": ask}
    body = shlex.quote(json.dumps({"model": model, **prompt, "max_tokens": 64}))
    route = "/v1/chat/completions" if chats else "/v1/completions"
    return OVER_HTTP.format(url=url, route=route, body=body)


def greet() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    server, port = os.getppid(), os.environ.get("HEADRACE_GRPC_PORT")
    target = f"127.0.0.1:{port or 50051}"
    with Client(target, retries=0) as client:
        while True:
            time.sleep(2)  # first, so that a server whose port is taken has time to say so
            if os.getppid() != server:
                return 1
            try:
                info = client.model_info(timeout_s=5)
                break
            except HeadraceError:
                continue
    print(f"\n> {QUESTION}", flush=True)
    raw = [] if info.has_chat_template else ["--raw"]
    options = ["--target", target, "--temperature", "0", "--max-tokens", "96", *raw]
    status = main(["generate", QUESTION, *options])
    print(NEXT.format(flag=f" --target {target}" if port else ""), flush=True)
    if http_port := os.environ.get("HEADRACE_HTTP_PORT"):
        url = f"http://127.0.0.1:{http_port}"
        print(http_example(url, info.model, info.has_chat_template), flush=True)
    return status


if __name__ == "__main__":
    sys.exit(greet())
