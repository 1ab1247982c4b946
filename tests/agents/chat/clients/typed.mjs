import assert from "node:assert/strict";
import { HttpAgent } from "@ag-ui/client";
import { DefaultChatTransport, validateUIMessages } from "ai";
import { Chat } from "./use-chat.mjs";
import { headers, url } from "./common.mjs";

const trip = { city: "Oslo", days: 3, hotel: null };
const shown = ({ parts }) => parts.filter((part) => part.type !== "step-start").map((part) => part.data ?? part.text);

const chat = new Chat({ id: "vercel", messages: [], transport: new DefaultChatTransport({ api: `${url}/vercel`, headers }) });
await chat.sendMessage({ text: "visit Oslo" });
assert.ifError(chat.error);
const stored = await validateUIMessages(await (await fetch(`${url}/vercel?id=vercel`, { headers })).json());
for (const reply of [chat.lastMessage, stored.at(-1)]) assert.deepEqual(shown(reply), [JSON.stringify(trip), trip]);

const agent = new HttpAgent({ url: `${url}/ag-ui`, headers, threadId: "ag-ui" });
agent.addMessage({ id: "m1", role: "user", content: "visit Oslo" });
assert.deepEqual((await agent.runAgent()).result, trip);
assert.deepEqual(JSON.parse(agent.messages.at(-1).content), trip);
assert.deepEqual((await agent.runAgent()).result, trip);
