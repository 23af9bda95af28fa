#!/usr/bin/env python3
"""Sends sound and hostile requests to a server that it starts on loopback, with caps on memory and descriptors.

It fails if the server ends, a sound request gets an answer other than the one that an idle server gives, memory
grows, or /health goes unanswered. It needs Linux, and no packages.

    tools/soak.py target/release/widelane
"""

import argparse
import collections
import contextlib
import http.client
import json
import random
import resource
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Json = dict[str, Any]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CONTEXT = 1024
# The model's embedding of this byte is NaN. No sound request has it, or may draw it.
DAMAGED_TOKEN = 7
CLIENTS = 12
IDLE_SECONDS = 5
PATIENCE_SECONDS = 300
HEALTH_SECONDS = 10
MOST_GROWTH_MB = 16
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
USELESS_OPENINGS = [
    b"",
    b"POST /v1/completions HTTP/1.1\r\nContent-Le",
    b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{",
    b"GET /health HTTP/1.1\r\n\r\n",
]


def gguf_value(value: Any) -> tuple[int, bytes]:
    """A value's type and bytes."""
    if isinstance(value, int):
        return 5, struct.pack("<i", value)
    if isinstance(value, float):
        return 6, struct.pack("<f", value)
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value)) + value.encode()
    items = [gguf_value(item) for item in value]
    return 9, struct.pack("<IQ", items[0][0], len(items)) + b"".join(data for _, data in items)


def write_model(path: Path) -> None:
    """A llama of one layer with random weights, whose tokens are bytes and whose KV cache takes 2 KB for each."""
    width, attention, vocabulary, numbers = 32, 512, 257, random.Random(0)
    keys: Json = {
        "general.architecture": "llama",
        "llama.context_length": CONTEXT,
        "llama.embedding_length": width,
        "llama.block_count": 1,
        "llama.feed_forward_length": width,
        "llama.attention.head_count": attention // 64,
        "llama.attention.key_length": 64,
        "llama.attention.value_length": 64,
        "llama.attention.layer_norm_rms_epsilon": 1e-6,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [f"<0x{byte:02X}>" for byte in range(256)] + ["</s>"],
        "tokenizer.ggml.token_type": [6] * 256 + [3],
        "tokenizer.ggml.scores": [0.0] * vocabulary,
        "tokenizer.ggml.eos_token_id": 256,
        "tokenizer.chat_template": TEMPLATE,
    }
    shapes = {name: [width, vocabulary] for name in ["token_embd", "output"]}
    shapes |= {name: [width] for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]}
    shapes |= {f"blk.0.attn_{name}": [width, attention] for name in "qkv"} | {"blk.0.attn_output": [attention, width]}
    shapes |= {f"blk.0.ffn_{name}": [width, width] for name in ["gate", "up", "down"]}
    head, body = b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(keys)), b""
    for key, value in keys.items():
        kind, data = gguf_value(value)
        head += gguf_value(key)[1] + struct.pack("<I", kind) + data
    for name, dims in shapes.items():
        values = [1.0] * width if len(dims) == 1 else [numbers.gauss(0, 0.2) for _ in range(dims[0] * dims[1])]
        if name == "token_embd":
            values[DAMAGED_TOKEN * width] = float("nan")
        head += gguf_value(f"{name}.weight")[1] + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, 0, len(body))
        body += struct.pack(f"<{len(values)}f", *values)
    path.write_bytes(head + bytes(-len(head) % 32) + body)


class Server:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stderr
        self.process, self.opening = process, ""
        self.warnings: collections.Counter[str] = collections.Counter()
        for line in process.stderr:
            self.opening += line
            if line.startswith("listening on "):
                self.port = int(line.rsplit(":", 1)[1])
                break
        else:
            raise SystemExit(f"the server did not start: {self.opening}")
        threading.Thread(target=self.read_log, daemon=True).start()

    def read_log(self) -> None:
        for line in self.process.stderr or []:
            if not line.startswith(("GET ", "POST ", "warning: POST ")):
                self.warnings["".join(letter for letter in line.strip() if not letter.isdigit())] += 1

    def call(
        self, path: str, body: bytes | None = None, seconds: float = PATIENCE_SECONDS, **headers: str
    ) -> tuple[int, bytes]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=seconds)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read()

    def post(self, request: Json, **headers: str) -> tuple[int, bytes]:
        path = CHAT if "messages" in request else COMPLETIONS
        return self.call(path, json.dumps(request).encode(), PATIENCE_SECONDS, **headers)

    def answer(self, request: Json) -> Any:
        """The text, the reason for its end and any probabilities, whether the reply is whole or streamed."""
        status, body = self.post(request)
        if status != 200:
            return f"{status} {body[:200]!r}"
        if not request.get("stream"):
            return json.loads(body)["choices"]
        chunks = [json.loads(line[6:]) for line in body.split(b"\n") if line.startswith(b"data: {")]
        choices = [chunk["choices"][0] for chunk in chunks]
        return "".join(choice["delta"].get("content", "") for choice in choices), choices[-1]["finish_reason"]

    def open(self, opening: bytes) -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE_SECONDS)
        connection.sendall(opening)
        return connection

    def open_request(self, request: Json) -> socket.socket:
        body = json.dumps(request).encode()
        return self.open(f"POST {COMPLETIONS} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)

    def metrics(self) -> dict[str, float]:
        lines = [line.split() for line in self.call("/metrics")[1].decode().splitlines() if line[0] != "#"]
        return {name.removeprefix("widelane_"): float(value) for name, value in lines}

    def megabytes(self, name: str) -> float:
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(name)) * 1024 / 1e6


@contextlib.contextmanager
def serving(binary: str, model: Path, *flags: str) -> Iterator[Server]:
    capped = ["bash", "-c", 'ulimit -v 1953125 -n 1024 && exec "$0" "$@"', binary, "serve", "-m", str(model)]
    command = [*capped, "--port", "0", "--widest", "--offload", "none", "-t", "1", "-c", str(CONTEXT), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
        finally:
            process.kill()


def with_schema(schema: Json) -> Json:
    form = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    return sound(0) | {"messages": [{"role": "user", "content": "Go"}], "response_format": form, "ignore_eos": False}


def sound(seed: int) -> Json:
    return {"seed": seed, "max_tokens": 6, "ignore_eos": True, "logit_bias": {str(DAMAGED_TOKEN): -100}}


def completion(seed: int, length: int) -> Json:
    return sound(seed) | {"prompt": random.Random(seed).choices(range(32, 127), k=length), "logprobs": 1}


def short_requests() -> list[Json]:
    def chat(seed: int) -> Json:
        messages = [{"role": "system", "content": "Be brief. " * 8}, {"role": "user", "content": f"{seed}?" * 5}]
        return sound(seed) | {"messages": messages, "stream": seed % 2 == 0}

    numbers = with_schema({"type": "array", "items": {"type": "integer"}})
    kinds: list[Callable[[int], Json]] = [chat, chat, lambda seed: completion(seed, 5 + seed % 90)]
    return [kinds[seed % 3](seed) for seed in range(150)] + [numbers | {"seed": seed} for seed in range(10)]


def long_requests() -> list[Json]:
    """Seven prompts that do not fit together, one near the context, and three answers that outgrow their room."""
    growing = [completion(seed, 9) | {"max_tokens": 600} for seed in range(3)]
    return [*(completion(seed, 700) for seed in range(7)), completion(7, CONTEXT - 3), *growing]


def hard_schemas() -> list[Json]:
    chain = {f"d{at}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{at + 1}"}}} for at in range(300)}
    names = [f"p{at}" for at in range(10_000)]
    words = "|".join(f"{at * 2_654_435_761 % 2**28:07x}" for at in range(2500))
    return [
        {"$defs": chain | {"d300": {"type": "string"}}, "$ref": "#/$defs/d0"},
        {"type": "object", "properties": {name: {"type": "integer"} for name in names}, "required": names},
        {"type": "string", "pattern": f"^({words})+$"},
    ]


@dataclass
class Soak:
    server: Server
    short: list[tuple[Json, Any]]
    long: list[tuple[Json, Any]]
    # Whether the server has the memory to prepare the largest requests.
    has_room: bool
    failures: list[str] = field(default_factory=list)
    sent: list[str] = field(default_factory=list)
    health_seconds: list[float] = field(default_factory=list)

    def expect(self, kind: str, got: Any, *allowed: Any) -> None:
        self.sent.append(kind)
        if got not in allowed:
            self.failures.append(f"{kind}: {str(got)[:300]}")

    def check(self, case: tuple[Json, Any]) -> None:
        self.expect("sound", self.server.answer(case[0]), case[1])

    def one_request(self, index: int) -> None:
        """Three in four are sound."""
        server, choose = self.server, random.Random(index)
        request, _ = case = choose.choice(self.short)
        match index % 20:
            case 0:
                self.expect(
                    "malformed", server.call(CHAT, json.dumps(request).encode()[: choose.randrange(60)])[0], 400
                )
            case 1:
                self.expect("foreign page", server.post(request, Origin="https://other.example")[0], 403)
            case 2:
                self.expect("failing", server.post(sound(0) | {"prompt": [65, DAMAGED_TOKEN]})[0], 500)
            case 3:
                with server.open_request(completion(index, 20) | {"max_tokens": CONTEXT, "stream": True}) as stream:
                    self.expect("abandoned", stream.recv(12)[9:], b"200")
            case 4:
                self.expect("too long", server.post({"prompt": "x" * (CONTEXT + 1)})[0], 400)
            case _:
                self.check(case)

    def long_prompts(self) -> None:
        with ThreadPoolExecutor(len(self.long)) as pool:
            list(pool.map(self.check, self.long))

    def schemas(self) -> None:
        for schema in hard_schemas():
            self.expect(
                "hard schema", self.server.post(with_schema(schema))[0], 200, 400, 400 if self.has_room else 413
            )

    def huge_prompts(self) -> None:
        body = json.dumps({"prompt": "a b " * 1_750_000}).encode()
        with ThreadPoolExecutor(30) as pool:
            for status, _ in pool.map(lambda _: self.server.call(COMPLETIONS, body), range(30)):
                self.expect("huge prompt", status, 400 if self.has_room else 413)

    def unfinished_uploads(self) -> None:
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nContent-Length: 8000000\r\n\r\n".encode()
        padding = b" " * 7_900_000

        def upload(_: int) -> None:
            with self.server.open(head) as connection:
                connection.settimeout(2)
                with contextlib.suppress(OSError):
                    connection.sendall(padding)
                    connection.recv(1)
            self.sent.append("unfinished upload")

        with ThreadPoolExecutor(60) as pool:
            list(pool.map(upload, range(60)))

    def useless_connections(self) -> None:
        """The server must close each one, including one that never reads its answer."""
        connections = [self.server.open_request(completion(0, 5) | {"max_tokens": 300, "logprobs": 20, "stream": True})]
        connections += [self.server.open(USELESS_OPENINGS[index % 4]) for index in range(1030)]
        for connection in reversed(connections):
            with connection, contextlib.suppress(ConnectionResetError):
                while connection.recv(1 << 16):
                    pass

    def guarded(self, work: Callable[..., None], *arguments: int) -> None:
        try:
            work(*arguments)
        except (OSError, http.client.HTTPException, LookupError, ValueError) as error:
            self.failures.append(f"{work.__name__}: {error!r}")

    def heavy_rows(self) -> None:
        rows = [self.long_prompts, self.schemas, self.huge_prompts, self.unfinished_uploads, self.useless_connections]
        with ThreadPoolExecutor(len(rows)) as pool:
            list(pool.map(self.guarded, rows))

    def round(self, indices: range) -> None:
        with ThreadPoolExecutor(1) as heavy, ThreadPoolExecutor(CLIENTS) as clients:
            rows = heavy.submit(self.heavy_rows)
            list(clients.map(lambda index: self.guarded(self.one_request, index), indices))
            rows.result()

    def ask_health(self) -> None:
        started = time.monotonic()
        if self.server.call("/health", seconds=HEALTH_SECONDS)[0] != 200:
            self.failures.append("/health was not 200")
        self.health_seconds.append(time.monotonic() - started)

    @contextlib.contextmanager
    def watching_health(self) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.1):
                self.guarded(self.ask_health)

        thread = threading.Thread(target=watch)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def resting_megabytes(self) -> float:
        """Once all that was lent to requests has come back."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.server.metrics()["request_bytes"] > 0:
            if time.monotonic() > deadline:
                self.failures.append("memory that was lent to requests did not come back")
                break
            time.sleep(0.1)
        return self.server.megabytes("RssAnon")

    def stop_twice(self) -> float:
        """Sends two signals while a stream waits behind long answers, and returns the seconds to the exit."""
        slow = completion(1, 900) | {"max_tokens": CONTEXT, "stream": True}
        with contextlib.ExitStack() as stack:
            streams = [stack.enter_context(self.server.open_request(slow | {"seed": seed})) for seed in range(60)]
            for stream in streams:
                stream.recv(1)
            self.server.process.terminate()
            while not any(line.startswith("stopping") for line in list(self.server.warnings)):
                time.sleep(0.001)
            started = time.monotonic()
            self.server.process.terminate()
            self.expect("stop", self.server.process.wait(PATIENCE_SECONDS), 0)
            seconds = time.monotonic() - started
            self.expect(
                "cut stream", any(b'data: {"error"' in stream.makefile("rb").read() for stream in streams), True
            )
        return seconds


def fill_folder(folder: Path) -> None:
    """Makes 2,000 more files of the largest that the folder has."""
    largest = max(folder.iterdir(), key=lambda file: file.stat().st_size)
    for index in range(2000):
        largest.with_suffix(f".{index}.widelane-sequence").hardlink_to(largest)


def run(soak: Soak, requests: int, rounds: int) -> list[str]:
    """Prints what it measured, and returns the failures."""
    print(soak.server.opening, end="")
    resting, started = [], time.monotonic()
    with soak.watching_health():
        for number in range(rounds):
            soak.round(range(requests * number // rounds, requests * (number + 1) // rounds))
            if soak.server.process.poll() is not None:
                raise SystemExit(f"the server ended with {soak.server.process.returncode}: {soak.server.warnings}")
            resting.append(soak.resting_megabytes())
            print(f"{len(soak.sent)} sent, {len(soak.failures)} failures, {resting[-1]:.0f} MB at rest", flush=True)
    print(f"in {time.monotonic() - started:.0f} s: {dict(collections.Counter(soak.sent))}")
    # The first round warms the allocator and the caches.
    if resting[-1] > resting[min(1, rounds - 1)] + MOST_GROWTH_MB:
        soak.failures.append(f"memory grew: {resting}")
    print(f"peak: {soak.server.megabytes('VmHWM'):.0f} MB resident, {soak.server.megabytes('VmPeak'):.0f} MB mapped")
    waits = soak.health_seconds
    print(f"/health: {len(waits)} answers, median {statistics.median(waits):.3f} s, slowest {max(waits):.2f} s")
    metrics = soak.server.metrics()
    for name in ["requests_set_aside_total", "connections_displaced_total", "cached_tokens_total"]:
        print(f"{name}: {metrics[name]:.0f}")
    print(f"exit {soak.stop_twice():.2f} s after the second signal")
    for line, count in soak.server.warnings.items():
        print(f"logged {count} times: {line}")
    return soak.failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--requests", type=int, default=20_000, help="small requests in all")
    parser.add_argument("--rounds", type=int, default=5, help="each has every heavy kind of load once")
    arguments = parser.parse_args()
    # This side needs more descriptors than the server is allowed.
    most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    with tempfile.TemporaryDirectory() as scratch:
        model, folder = Path(scratch, "tiny.gguf"), Path(scratch, "cache")
        write_model(model)
        with serving(arguments.binary, model, "--cache-memory", "0", "--speculate", "off") as idle:
            short, long = ([(each, idle.answer(each)) for each in kind] for kind in [short_requests(), long_requests()])
        if refused := [answer for _, answer in short + long if isinstance(answer, str)]:
            raise SystemExit(f"an idle server refused a sound request: {refused[0]}")
        with serving(arguments.binary, model, "--prompt-cache", str(folder)) as filler:
            filler.answer(long[0][0])
            filler.process.terminate()
            filler.process.wait()
        fill_folder(folder)
        flags = ["--prompt-cache", str(folder), "--idle-timeout", str(IDLE_SECONDS), "--queue", "100"]
        with serving(arguments.binary, model, *flags) as server:
            failures = run(Soak(server, short, long, has_room=True), arguments.requests, arguments.rounds)
        # So small a model cannot fill the cap. This leaves room for one context, so that answers must take turns.
        with serving(arguments.binary, model, *flags, "--memory", "75") as server:
            failures += run(Soak(server, short, long, has_room=False), arguments.requests // 20, rounds=1)
    for failure, count in collections.Counter(failures).most_common(20):
        print(f"FAILED {count} times: {failure}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
