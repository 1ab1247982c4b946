import assert from "node:assert/strict";
import { HttpAgent } from "@ag-ui/client";
import { ask, headers, history, line, until, url } from "./common.mjs";

const open = (initialMessages) => new HttpAgent({ url, headers, threadId: "ag-ui", initialMessages, fetch: line.fetch });
const shown = (messages) =>
  messages.flatMap(({ content, toolCalls = [] }) => [content, ...toolCalls.map((call) => call.function.name)]).filter(Boolean);
const last = () => shown(agent.messages.slice(agent.messages.findLastIndex((message) => message.role === "user") + 1));
const reload = async () => open(await history("ag-ui"));
const say = (content, subscriber) => {
  agent.addMessage({ id: `m${Math.random()}`, role: "user", content });
  return agent.runAgent({}, subscriber);
};
const answer = (approved) =>
  agent.runAgent({ resume: [{ interruptId: agent.pendingInterrupts[0].id, status: "resolved", payload: { approved } }] });

let agent = open([]);
await say("balance ada");
assert.deepEqual(last(), ["One moment.", "balance", "ada has $5.", "That is settled."]);

await say("confirm ada");
assert.equal(agent.pendingInterrupts[0].message, "Go ahead, ada?");
await answer(false);
assert.deepEqual(last(), ["One moment.", "confirm", "This was not approved.", "That is settled."]);

await say("confirm ada");
agent = await reload();
await agent.runAgent();
await answer(true);
assert.deepEqual(last(), ["One moment.", "confirm", "Confirmed.", "That is settled."]);

// The model cannot go on before its cue, so nothing here was buffered.
let sent = say("hold ag-ui");
await until(() => last().includes("First half, "));
line.drop();
await assert.rejects(sent);
ask("cue ag-ui");
await agent.runAgent();
assert.deepEqual(last(), ["Hm.", "First half, second half."]);

sent = say("refund ada");
await until(() => /waiting for someone to review/.test(last().at(-1)));
line.drop();
await assert.rejects(sent);
agent = await reload();
await agent.runAgent({}, { onCustomEvent: ({ event }) => void (event.value.state === "waiting" && ask("approve")) });
assert.deepEqual([last()[2], last().at(-1)], ["Refunded.", "That is settled."]);
const stored = shown((await reload()).messages);
assert.deepEqual(stored, shown(agent.messages).filter((text) => !text.includes("waiting")));
assert.equal(stored.length, 22);

let error;
await say("fail", { onRunErrorEvent: ({ event }) => void (error = event.message) }).catch(() => {});
assert.equal(error, "Something went wrong, and this reply could not be finished.");
await say("Hello");
assert.deepEqual(last(), ["You said: Hello"]);
