"""Anthropic's and ollama's clients, and plain HTTP, for the server that an OpenAI client talks to."""

import json
import urllib.error
import urllib.request

import anthropic
import ollama

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
STRICT_CITY = CITY | {"additionalProperties": False}
HELLO = [{"role": "user", "content": "Hello"}]


def root(client):
    return str(client.base_url).removesuffix("/v1/")


def as_anthropic(client, **options):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    defaults = {"api_key": "secret", "max_retries": 0, "timeout": 60, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=root(client), http_client=direct, **defaults | options)


def as_ollama(client, key="secret"):
    return ollama.Client(root(client), headers={"Authorization": f"Bearer {key}"}, trust_env=False, timeout=60)


def opened(client, path, body=None):
    """The reply to a POST of `body`, or to a GET, whatever its status."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(root(client) + path, data, {"Authorization": "Bearer secret"})
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
    except urllib.error.HTTPError as refusal:
        return refusal


def send(client, path, body=None):
    with opened(client, path, body) as reply:
        return reply.status, reply.read().decode()


def metric(client, name):
    lines = send(client, "/metrics")[1].splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"widelane_{name} "))


def fetch(client, path, body=None):
    status, text = send(client, path, body)
    assert status == 200, text
    return json.loads(text)
