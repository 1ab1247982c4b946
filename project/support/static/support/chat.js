// A small client of ChatView, in the protocol of Vercel's AI SDK. All that the server sends is shown as text.

const [log, status, problem, composer] = ["log", "status", "problem", "composer"].map((id) => document.getElementById(id));
const { text: input, csrfmiddlewaretoken: token } = composer.elements;
const sendButton = composer.querySelector("button");
const scroller = document.querySelector("main");

const CALLS = { look_up_orders: "Looking up your order", "refund-policy": "Checking our policy", refund: "Asking for a refund" };
const STATES = { working: "Working on it…", waiting: "Waiting for a manager. You can close this page and come back." };
const SLOW = "This is taking longer than usual. Your message is saved, and the answer will appear here.";
const SLOW_AFTER = 8000;
const RETRY_AFTER = 2000;

const storageKey = `support-chat-${composer.dataset.user}`;
const chatId = localStorage.getItem(storageKey) ?? "first";
const newId = () => crypto.getRandomValues(new BigUint64Array(2)).join("-");

/** The server has said no, in words meant for the customer. Anything else is worth another try. */
class Refusal extends Error {}

async function request(path, options) {
  const response = await fetch(composer.action + path, options);
  if (response.ok) return response;
  if (response.status >= 500) throw new Error(response.statusText);
  const isForUs = response.headers.get("Content-Type")?.startsWith("text/plain");
  if (response.status === 403) throw new Refusal("You have been signed out. Reload the page to sign in again.");
  throw new Refusal(isForUs ? await response.text() : "That did not work. Please reload the page.");
}

async function persistently(action) {
  for (;;) {
    try {
      const result = await action();
      problem.textContent = "";
      return result;
    } catch (error) {
      if (error instanceof Refusal) throw error;
      problem.textContent = "We cannot reach the shop right now. Trying again…";
      await new Promise((resolve) => setTimeout(resolve, RETRY_AFTER));
    }
  }
}

function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

/** Keeps the newest line in view, unless the customer has scrolled up. */
function draw(change) {
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

const addCall = (reply, name) => add(reply, "p", "call", CALLS[name] ?? "Working");

function addMessage({ id, role, parts }) {
  const message = Object.assign(add(log, "div", role), { id });
  for (const part of parts) {
    if (part.type === "text") add(message, "p", "text", part.text);
    else if (part.toolCallId) addCall(message, part.type.replace("tool-", ""));
  }
  return message;
}

let slowTimer;
function showState(state) {
  clearTimeout(slowTimer);
  status.textContent = STATES[state] ?? "";
  sendButton.disabled = state in STATES;
  if (state === "working") slowTimer = setTimeout(() => draw(() => (status.textContent = SLOW)), SLOW_AFTER);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const frames = (rest + read.value).split("\n\n");
    rest = frames.pop();
    yield* frames.filter((frame) => frame.startsWith("data: {")).map((frame) => JSON.parse(frame.slice(6)));
  }
}

/** Draws a reply from its beginning, and returns the state in which the stream left it. */
async function show(response) {
  let reply, text;
  let stepTexts = [];
  let state = "working";
  const handlers = {
    start: ({ messageId: id }) => {
      reply = document.getElementById(id) ?? addMessage({ id, role: "assistant", parts: [] });
      reply.replaceChildren();
      problem.textContent = "";
    },
    "start-step": () => (stepTexts = []),
    "text-start": () => stepTexts.push((text = add(reply, "p", "text"))),
    "text-delta": ({ delta }) => text.append(delta),
    "data-restart": () => stepTexts.forEach((one) => one.remove()),
    "tool-input-start": ({ toolName }) => addCall(reply, toolName),
    "message-metadata": ({ messageMetadata }) => (state = messageMetadata.state),
    error: ({ errorText }) => add(reply, "p", "text", errorText),
  };
  for await (const chunk of chunksOf(response)) {
    draw(() => {
      handlers[chunk.type]?.(chunk);
      showState(state);
    });
  }
  return state;
}

async function follow(state) {
  while (state in STATES) {
    state = await persistently(async () => {
      const response = await request(`/${chatId}/stream`);
      return response.status === 204 ? "done" : show(response);
    });
  }
  showState(state);
}

function report(error) {
  showState("done");
  problem.textContent = error.message;
}

async function load() {
  const { messages, state } = await persistently(async () => (await request(`?id=${chatId}`)).json());
  log.replaceChildren();
  messages.forEach(addMessage);
  showState(state);
  scroller.scrollTop = scroller.scrollHeight;
  await follow(state);
}

async function send(text) {
  const message = { id: newId(), role: "user", parts: [{ type: "text", text }] };
  const shown = addMessage(message);
  showState("working");
  scroller.scrollTop = scroller.scrollHeight;
  const headers = { "Content-Type": "application/json", "X-CSRFToken": token.value };
  const options = { method: "POST", headers, body: JSON.stringify({ id: chatId, messages: [message] }) };
  let response;
  try {
    response = await persistently(() => request("", options)); // The message's id makes a repeat harmless.
  } catch (error) {
    shown.remove();
    input.value ||= text;
    throw error;
  }
  await follow(await show(response).catch(() => "working"));
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const text = input.value.trim();
  input.value = problem.textContent = "";
  if (text) send(text).catch(report);
});
document.getElementById("new-chat").addEventListener("click", () => {
  localStorage.setItem(storageKey, newId());
  location.reload();
});
load().catch(report);
