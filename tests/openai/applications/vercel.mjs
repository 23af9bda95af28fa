// Runs an errand and asks for an object through Vercel's SDK, and prints what came of it. The argument is the address.

import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { Output, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [baseURL, provider, secret] = process.argv.slice(2);
const settings = { baseURL, apiKey: "secret" };
const model = {
  default: createOpenAI(settings)("any"),
  chat: createOpenAI(settings).chat("any"),
  anthropic: createAnthropic(settings)("any"),
}[provider];

const read = tool({ inputSchema: z.object({ name: z.string() }), execute: async ({ name }) => `${name}: ${secret}` });
const errand = { model, prompt: "What is in the note?", tools: { read }, stopWhen: stepCountIs(3), maxRetries: 0 };
const outline = (steps) => steps.map((step) => [step.reasoningText ?? "", step.text, step.finishReason]);
const output = Output.object({ schema: z.object({ city: z.enum(["Oslo"]) }) });

console.log(JSON.stringify({
  whole: outline((await generateText(errand)).steps),
  streamed: outline(await streamText(errand).steps),
  object: (await generateText({ model, prompt: "Name a city.", output, maxRetries: 0 })).output,
}));
