import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, baseURL, apiKey] = process.argv.slice(2);
const model = {
  default: createOpenAI({ baseURL, apiKey }),
  chat: createOpenAI({ baseURL, apiKey }).chat,
  compatible: createOpenAICompatible({ name: "lmworker", baseURL, apiKey }),
}[provider]("scripted");
const common = { model, experimental_telemetry: { isEnabled: false } };

const weather = tool({
  description: "The weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => `Rain in ${city}`,
});
const loop = { ...common, prompt: "Weather?", tools: { weather }, stopWhen: stepCountIs(2) };

const stream = [];
for await (const piece of streamText({ ...common, prompt: "Stream?" }).textStream) {
  stream.push(piece);
}
const chat = await generateText({ ...common, prompt: "Chat?" });
const wholeLoop = await generateText(loop);
const streamedLoop = await streamText(loop).text;
console.log(JSON.stringify({ stream, chat: chat.text, tool_loops: [wholeLoop.text, streamedLoop] }));
