// The conversation, and what the user does with it.

import { element, render } from "./markdown.js";
import * as server from "./server.js";

const page = Object.fromEntries([...document.querySelectorAll("[id]")].map((part) => [part.id, part]));
let messages = [];
/** Stops the answer that is being written, if there is one. */
let stopper = null;

/** One answer as it is shown. It is drawn at most once a frame, however fast its tokens come. */
class AnswerView {
  message = { role: "assistant", content: "", thinking: "" };
  #reasoning = element("div", [], { className: "reasoning" });
  #fold = element("details", [element("summary", ["Reasoning"]), this.#reasoning], { hidden: true });
  #text = element("div", [], { className: "text" });
  #speed = element("div", ["Waiting for the model…"], { className: "speed" });
  article = element("article", [this.#fold, this.#text, this.#speed], { className: "assistant" });
  #status = "";
  #first = null;
  #isDue = false;

  add(line) {
    this.message.content += line.message.content;
    this.message.thinking += line.message.thinking ?? "";
    if (line.eval_count === 0 && !line.done) return;
    this.#status = line.done ? finalSpeed(line) : this.#liveSpeed(line.eval_count);
    if (!this.#isDue) requestAnimationFrame(() => this.draw());
    this.#isDue = true;
  }

  #liveSpeed(tokens) {
    this.#first ??= { tokens, time: performance.now() };
    const seconds = (performance.now() - this.#first.time) / 1000;
    return describeSpeed(tokens, (tokens - this.#first.tokens) / seconds);
  }

  breakOff() {
    this.#status = [this.#status, "stopped"].filter(Boolean).join(" · ");
  }

  draw() {
    this.#isDue = false;
    const { scrollHeight, scrollTop, clientHeight } = page.scroller;
    this.#fold.hidden = this.message.thinking === "";
    this.#reasoning.textContent = this.message.thinking;
    this.#text.replaceChildren(render(this.message.content));
    this.#speed.textContent = this.#status;
    // A reader who has scrolled up is left there.
    if (scrollHeight - scrollTop - clientHeight < 40) scrollToEnd();
  }
}

function describeSpeed(tokens, perSecond) {
  return `${tokens} tokens` + (Number.isFinite(perSecond) && perSecond > 0 ? ` · ${perSecond.toFixed(1)} tokens/s` : "");
}

function finalSpeed(line) {
  const prompt = `${line.prompt_eval_count} in the prompt, read in ${(line.prompt_eval_duration / 1e9).toFixed(2)} s`;
  const cut = line.done_reason === "length" ? " · cut off, since the context is full" : "";
  return `${describeSpeed(line.eval_count, line.eval_count / (line.eval_duration / 1e9))} · ${prompt}${cut}`;
}

function scrollToEnd() {
  page.scroller.scrollTop = page.scroller.scrollHeight;
}

function showProblem(error) {
  page.problem.textContent = error?.message ?? "";
  page.problem.hidden = !error;
  page.unlock.hidden = !(error instanceof server.KeyNeeded);
  page.ask.hidden = !page.unlock.hidden;
}

function setStopper(controller) {
  stopper = controller;
  page.send.hidden = Boolean(stopper);
  page.stop.hidden = !stopper;
}

function requestFor(conversation) {
  const system = page.system.value.trim() ? [{ role: "system", content: page.system.value }] : [];
  return {
    model: page.model.value,
    messages: [...system, ...conversation],
    think: page.think.value === "" ? null : page.think.value === "true",
    options: { temperature: page.temperature.value === "" ? null : Number(page.temperature.value) },
  };
}

async function ask(text) {
  const [conversation, question, answer] = [messages, { role: "user", content: text }, new AnswerView()];
  const asked = element("article", [text], { className: "user" });
  const body = requestFor([...conversation, question]);
  page.turns.append(asked, answer.article);
  page.question.value = "";
  scrollToEnd();
  showProblem(null);
  setStopper(new AbortController());
  try {
    for await (const line of server.chat(body, stopper.signal)) answer.add(line);
  } catch (error) {
    answer.breakOff();
    if (error.name !== "AbortError") showProblem(error);
  }
  setStopper(null);
  if (answer.message.content || answer.message.thinking) {
    conversation.push(question, answer.message);
    answer.draw();
    showKernels(body.model).catch(showProblem);
  } else {
    // A question that got nothing goes back to be edited or sent again.
    asked.remove();
    answer.article.remove();
    page.question.value ||= text;
  }
}

async function showKernels(model) {
  const { prefill, decode, threads } = await server.kernels(model);
  page.kernels.textContent =
    `Kernels: ${prefill.join(", ")} for prompts, and ${decode.join(", ")} for answers. Threads: ${threads.decode}.`;
}

async function listModels() {
  const names = await server.modelNames();
  page.model.replaceChildren(...names.map((name) => new Option(name)));
  if (names.includes(localStorage.getItem("model"))) page.model.value = localStorage.getItem("model");
  showProblem(names.length ? null : new Error("No model is cached. Run `widelane pull`, and reload this page."));
}

page.ask.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!stopper && page.question.value.trim()) ask(page.question.value);
});
page.question.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    page.ask.requestSubmit();
  }
});
page.stop.addEventListener("click", () => stopper?.abort());
page.clear.addEventListener("click", () => {
  stopper?.abort();
  messages = [];
  page.turns.replaceChildren();
  page.question.focus();
});
page.model.addEventListener("change", () => {
  localStorage.setItem("model", page.model.value);
  page.kernels.textContent = "";
});
page.unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  server.setKey(page.key.value.trim());
  listModels().catch(showProblem);
});
listModels().catch(showProblem);
