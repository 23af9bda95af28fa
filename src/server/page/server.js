// The page's requests. Their paths are relative, so that a proxy may serve it under a prefix.

export class KeyNeeded extends Error {}

/** The key lasts as long as the tab. */
export function setKey(key) {
  sessionStorage.setItem("key", key);
}

async function request(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  if (response.status === 401) throw new KeyNeeded(key ? "That key is wrong." : "This server needs its API key.");
  if (!response.ok) {
    const { error } = await response.json().catch(() => ({}));
    throw new Error(error?.message ?? error ?? `The server answered ${response.status}.`);
  }
  return response;
}

export async function modelNames() {
  const { data } = await (await request("v1/models")).json();
  return data.map((model) => model.id);
}

export async function kernels(model) {
  return (await request(`kernels?model=${encodeURIComponent(model)}`)).json();
}

/** The lines of an answer in ollama's dialect, as they arrive. */
export async function* chat(body, signal) {
  const response = await request("api/chat", { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unfinished + part.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.map((text) => JSON.parse(text))) {
      if (line.error) throw new Error(line.error);
      yield line;
      if (line.done) return;
    }
  }
  throw new Error("The connection closed before the answer's end.");
}
