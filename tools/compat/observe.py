"""Runs a case, and gives the facts that it shows. The recorder and the check both see a program through this.

A case is a JSON object, and its first key says its kind:

    help     a command whose flags are wanted
    run      a command line, with any `stdin`. `output` is "json" or "text", if it matters. `writes` names a file whose
             hash matters, and `keeps` is a pattern for files that must be left as they are
    request  a method and a path, with any `body`, for the server that the command line `server` starts
    hub      a command line, in which {hub} is the address of a mock hub that has no models

`exact` lists the JSON fields whose values matter, and not only their types.
"""

import contextlib
import hashlib
import http.client
import http.server
import json
import os
import re
import subprocess
import threading
from collections.abc import Iterator
from typing import Any

from .facts import Facts, add, add_json
from .flags import flags
from .program import PATIENCE_SECONDS, Broken, Program

Case = dict[str, Any]


class Observer(contextlib.ExitStack):
    """Keeps each server running from its first request until the end of the `with` block."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.addresses: dict[str, str] = {}

    def observe(self, case: Case) -> Facts:
        if "help" in case:
            return flags(self.program.output(f"{case['help']} --help"))
        if "request" in case:
            return self.request(case)
        return self.hub(case) if "hub" in case else self.run(case)

    def run(self, case: Case) -> Facts:
        folder = self.program.folder
        # While a file is open, none that replaces it can take its inode.
        paths = sorted(folder.glob(case["keeps"])) if "keeps" in case else []
        kept = {path: self.enter_context(path.open()) for path in paths}
        result = self.program.run(case["run"], case.get("stdin", ""))
        facts: Facts = {"exit status =": [str(result.returncode)]}
        if "output" in case and result.returncode != 0:
            raise Broken(f"it exits with {result.returncode}: {result.stderr.strip()}")
        if case.get("output") == "json":
            add_json(facts, json.loads(result.stdout), case.get("exact", []))
        elif case.get("output") == "text":
            add(facts, "output =", result.stdout)
        if "writes" in case:
            add(facts, "SHA-256 =", hashlib.sha256((folder / case["writes"]).read_bytes()).hexdigest())
        for path, file in kept.items():
            add(facts, f"{path.name} is kept =", path.exists() and path.stat().st_ino == os.fstat(file.fileno()).st_ino)
        return facts

    @contextlib.contextmanager
    def serving(self, line: str) -> Iterator[str]:
        arguments, environment = self.program.invocation(line)
        folder = self.program.folder
        with subprocess.Popen(arguments, env=environment, cwd=folder, stderr=subprocess.PIPE, text=True) as server:
            try:
                assert server.stderr
                log = []
                for entry in server.stderr:
                    log.append(entry)
                    if entry.startswith("listening on http://"):
                        break
                else:
                    raise Broken(f"`{line}` never said where it listens: {''.join(log)}")
                # A full pipe would stop the server.
                threading.Thread(target=server.stderr.read, daemon=True).start()
                yield log[-1].strip().removeprefix("listening on http://")
            finally:
                server.terminate()
                server.wait(PATIENCE_SECONDS)
        if server.returncode != 0:
            raise Broken(f"`{line}` exits with {server.returncode} on SIGTERM")

    def request(self, case: Case) -> Facts:
        if case["server"] not in self.addresses:
            self.addresses[case["server"]] = self.enter_context(self.serving(case["server"]))
        method, path = case["request"].split()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {case.get('key', 'secret')}"}
        connection = http.client.HTTPConnection(self.addresses[case["server"]], timeout=PATIENCE_SECONDS)
        with contextlib.closing(connection):
            connection.request(method, path, json.dumps(case["body"]) if "body" in case else None, headers)
            reply = connection.getresponse()
            text, media_type = reply.read().decode(), reply.headers.get_content_type()

        facts: Facts = {"status =": [str(reply.status)], "media type =": [media_type]}
        if media_type == "application/json":
            add_json(facts, json.loads(text), case.get("exact", []))
        elif media_type == "text/event-stream":
            *chunks, last = re.findall(r"^data: ?(.*)$", text, re.MULTILINE)
            add(facts, "last event =", last)
            for chunk in chunks:
                add_json(facts, json.loads(chunk), case.get("exact", []))
        else:
            for name, kind in re.findall(r"^# TYPE (\w+) (\w+)$", text, re.MULTILINE):
                add(facts, name, kind)
            for name, label in re.findall(r"^(\w+)(?:\{(\w+)=.*\})? ", text, re.MULTILINE):
                add(facts, name, f"by {label}" if label else "sample")
        return facts

    def hub(self, case: Case) -> Facts:
        facts: Facts = {"asks the hub =": ["False"]}

        class Hub(http.server.BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                facts["asks the hub ="] = ["True"]
                add(facts, "authorization =", self.headers["Authorization"])
                self.send_error(404)

            def log_message(self, format: str, *arguments: Any) -> None:
                """The log would only clutter the report."""

        with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
            threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
            result = self.program.run(case["hub"].format(hub=f"http://127.0.0.1:{hub.server_port}"))
            hub.shutdown()
        add(facts, "exit status =", result.returncode)
        return facts
