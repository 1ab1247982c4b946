import { AbstractChat } from "ai";

/** What `useChat` holds, without React. */
export class Chat extends AbstractChat {
  constructor({ messages, ...options }) {
    const state = {
      status: "ready",
      messages,
      pushMessage: (message) => state.messages.push(structuredClone(message)),
      popMessage: () => state.messages.pop(),
      replaceMessage: (index, message) => (state.messages[index] = structuredClone(message)),
      snapshot: structuredClone,
    };
    super({ ...options, state });
  }
}
