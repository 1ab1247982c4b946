import assert from "node:assert/strict";
import { DefaultChatTransport, lastAssistantMessageIsCompleteWithApprovalResponses, validateUIMessages } from "ai";
import { Chat } from "./use-chat.mjs";
import { ask, headers, history, line, until, url } from "./common.mjs";

const open = (messages) =>
  new Chat({
    id: "vercel",
    messages,
    transport: new DefaultChatTransport({ api: url, headers, fetch: line.fetch }),
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
  });
const shown = (message) =>
  message.parts
    .filter((part) => part.type === "text" || part.toolCallId)
    .map((part) => part.text ?? `${part.type}(${part.input.name}) ${part.output ?? part.state}`);
const reload = async () => open(await validateUIMessages({ messages: await history("vercel") }));
const last = () => shown(chat.lastMessage);
const answer = async (approved) => {
  await chat.addToolApprovalResponse({ id: chat.lastMessage.parts.at(-1).approval.id, approved });
  await until(() => chat.error || (chat.status === "ready" && chat.lastMessage.metadata.state === "done"));
  assert.ifError(chat.error);
};

let chat = open([]);
await chat.resumeStream();
await chat.sendMessage({ text: "balance ada" });
assert.ifError(chat.error);
assert.deepEqual(last(), ["One moment.", "tool-balance(ada) ada has $5.", "That is settled."]);

await chat.sendMessage({ text: "confirm ada" });
await answer(false);
assert.deepEqual(last(), ["One moment.", "tool-confirm(ada) output-denied", "That is settled."]);

await chat.sendMessage({ text: "confirm ada" });
chat = await reload();
await answer(true);
assert.deepEqual(last(), ["One moment.", "tool-confirm(ada) Confirmed.", "That is settled."]);

// The model cannot go on before its cue, so nothing here was buffered.
let sent = chat.sendMessage({ text: "hold vercel" });
await until(() => last().includes("First half, "));
line.drop();
await sent;
assert.equal(chat.status, "error");
ask("cue vercel");
await chat.resumeStream();
assert.deepEqual(last(), ["First half, second half."]);
assert.deepEqual(chat.lastMessage.parts.filter((part) => part.type === "reasoning").map((part) => part.text), ["Hm."]);

sent = chat.sendMessage({ text: "refund ada" });
await until(() => chat.lastMessage.metadata?.state === "waiting");
assert.match(last().at(-1), /waiting for someone to review/);
await chat.stop();
chat = await reload();
sent = chat.resumeStream();
await until(() => chat.status === "streaming");
ask("approve");
await sent;
assert.deepEqual([last()[1], last().at(-1)], ["tool-refund(ada) Refunded.", "That is settled."]);
assert.equal(chat.messages.length, 10);
assert.deepEqual((await reload()).messages.slice(0, 8).map(shown), chat.messages.slice(0, 8).map(shown));

await chat.sendMessage({ text: "fail" });
assert.equal(chat.error.message, "Something went wrong, and this reply could not be finished.");
await chat.sendMessage({ text: "Hello" });
assert.deepEqual(last(), ["You said: Hello"]);
assert.equal((await reload()).messages.length, 14);
