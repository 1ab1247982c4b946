// Runs the how-to's two examples, which the test has saved beside this file, as a page at /chat would.
import assert from "node:assert/strict";
import { headers, url } from "./common.mjs";
import { Chat } from "./use-chat.mjs";

const realFetch = fetch;
let protocol;
Object.assign(globalThis, {
  csrfToken: headers["X-CSRFToken"],
  fetch: (path, options = {}) =>
    realFetch(path.replace("/chat", `${url}/${protocol}`), { ...options, headers: { ...options.headers, Cookie: headers.Cookie } }),
});

globalThis.chatId = protocol = "vercel";
const chat = new Chat((await import("./example-0.mjs")).options);
await chat.resumeStream();
await chat.sendMessage({ text: "Again" });
assert.deepEqual([chat.messages.length, chat.lastMessage.parts.at(-1).text], [16, "You said: Again"]);

globalThis.chatId = protocol = "ag-ui";
const { agent } = await import("./example-1.mjs");
assert.deepEqual([agent.messages[0].content, agent.messages.at(-1).content], ["balance ada", "You said: Hello"]);
