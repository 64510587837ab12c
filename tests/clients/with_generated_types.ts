import createClient from "openapi-fetch";

import type { paths } from "./lmworker.js";

declare const process: { argv: string[] };
const [baseUrl, key] = process.argv.slice(2);
const api = createClient<paths>({ baseUrl, headers: { Authorization: `Bearer ${key}` } });
const messages = [{ role: "user" as const, content: "Hi" }];
const model = "scripted";

const created = await api.POST("/v1/jobs", { body: { messages, max_tokens: 99 } });
const params = { path: { job_id: created.data!.id }, query: { wait: 30 } };
const job = await api.GET("/v1/jobs/{job_id}", { params });
const texts: (string | null | undefined)[] = [job.data?.result?.text];

// A route that can stream has a union of its whole reply and its events.
const chat = (await api.POST("/v1/chat/completions", { body: { model, messages } })).data;
if (chat?.object === "chat.completion") texts.push(chat.choices[0].message.content);

const response = (await api.POST("/v1/responses", { body: { model, input: messages } })).data;
for (const item of response && "output" in response ? response.output : []) {
  const part = item.type === "message" ? item.content[0] : "";
  if (typeof part !== "string" && part.type === "output_text") texts.push(part.text);
}

const message = (await api.POST("/v1/messages", { body: { model, messages, max_tokens: 99 } })).data;
for (const block of message?.type === "message" ? message.content : []) {
  if (block.type === "text") texts.push(block.text);
}

// @ts-expect-error The types are real, so a wrong request does not compile.
const refused = await api.POST("/v1/responses", { body: { model, max_output_tokens: "many" } });
console.log(JSON.stringify({ texts, param: refused.error?.error.param }));
