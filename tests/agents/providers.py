"""Each provider's documented wire format, as replies for the loopback server, and its real client aimed there.

`reply` takes pieces: text, a `Thought`, or a (tool, arguments) pair. `stop` is the provider's own word for why the
reply ended. With `cut`, the stream closes cleanly inside its last piece, as a proxy's time limit makes it do.
"""

import json
from dataclasses import dataclass
from uuid import uuid4

from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider

TOKENS_IN, TOKENS_OUT = 1000, 100


@dataclass
class Thought:
    text: str


def whole_body(status, body, kind="application/json", **headers):
    def reply(handler):
        handler.send_response(status)
        for name, value in {"Content-Type": kind, "Content-Length": len(body), **headers}.items():
            handler.send_header(name.replace("_", "-"), str(value))
        handler.end_headers()
        handler.wfile.write(body.encode())

    return reply


class Provider:
    def __init__(self, server):
        self.server, self.origin = server, server.url.removesuffix("/v1")
        self.model = self.connect("local")

    def will(self, *replies):
        self.server.replies[:], self.server.requests[:] = replies, []

    @property
    def sent(self):
        """Each request's body, as text."""
        return [json.dumps(request) for request in self.server.requests]

    def reply(self, *pieces, stop=None, cut=False, then=None):
        """`then` is one more event, such as an error."""
        events = list(self.events(pieces, stop, cut))

        def reply(handler):
            handler.begin()
            for event in [*events, then] if then else events:
                name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
                handler.chunk(f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n")
            handler.chunk("")

        return reply

    def refuse(self, why, **headers):
        status, body = self.error(why)
        return whole_body(status, json.dumps(body), **headers)


class OpenAIChat(Provider):
    def connect(self, name):
        return OpenAIChatModel(name, provider=OpenAIProvider(self.server.url, "test"))

    def error(self, why):
        status, kind, code, message = {
            "rate": (429, "requests", "rate_limit_exceeded", "Rate limit reached for requests"),
            "overload": (503, "server_error", None, "The engine is currently overloaded, please try again later"),
            "window": (400, "invalid_request_error", "context_length_exceeded", "Your input exceeds the window."),
            "key": (401, "invalid_request_error", "invalid_api_key", "Incorrect API key provided"),
        }[why]
        return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def overload_event(self):
        return self.error("overload")[1]

    def events(self, pieces, stop, cut):
        chunk = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "local"}

        def delta(finish=None, **fields):
            return {**chunk, "choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}

        yield delta(role="assistant", content="")
        for index, piece in enumerate(pieces):
            if isinstance(piece, tuple):
                begun = {"id": f"call_{index}", "type": "function", "function": {"name": piece[0], "arguments": ""}}
                yield delta(tool_calls=[{"index": index, **begun}])
                if not cut:
                    yield delta(tool_calls=[{"index": index, "function": {"arguments": json.dumps(piece[1])}}])
            else:  # OpenAI shows no reasoning here, but compatible servers do.
                yield delta(reasoning_content=piece.text) if isinstance(piece, Thought) else delta(content=piece)
        if not cut:
            yield delta(stop or ("tool_calls" if isinstance(pieces[-1], tuple) else "stop"))
            usage = {"prompt_tokens": TOKENS_IN, "completion_tokens": TOKENS_OUT}
            yield {**chunk, "choices": [], "usage": {**usage, "total_tokens": TOKENS_IN + TOKENS_OUT}}
            yield "[DONE]"


class OpenAIResponses(OpenAIChat):
    def connect(self, name):
        return OpenAIResponsesModel(name, provider=OpenAIProvider(self.server.url, "test"))

    def overload_event(self):
        return {"type": "error", "code": "server_error", "message": "Overloaded", "param": None, "sequence_number": 9}

    def events(self, pieces, stop, cut):
        def event(kind, **fields):
            return {"type": f"response.{kind}", "sequence_number": 0, **fields}

        response = {"id": "resp_1", "object": "response", "created_at": 1, "model": "local", "output": []}
        yield event("created", response={**response, "status": "in_progress"})
        for index, piece in enumerate(pieces):
            at = {"output_index": index, "item_id": f"item_{index}"}
            if isinstance(piece, tuple):
                item = {"type": "function_call", "call_id": f"call_{index}", "name": piece[0], "arguments": ""}
                rest = [] if cut else [event("function_call_arguments.delta", **at, delta=json.dumps(piece[1]))]
            elif isinstance(piece, Thought):
                item = {"type": "reasoning", "summary": []}
                rest = [event("reasoning_summary_text.delta", **at, summary_index=0, delta=piece.text)]
            else:
                item = {"type": "message", "role": "assistant", "status": "in_progress", "content": []}
                rest = [event("output_text.delta", **at, content_index=0, delta=piece)]
            yield from (event("output_item.added", output_index=index, item={**item, "id": at["item_id"]}), *rest)
        response["usage"] = {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT, "total_tokens": 1100}
        if stop == "failed":
            error = {"code": "server_error", "message": "The model failed to generate a response."}
            yield event("failed", response={**response, "status": "failed", "error": error})
        elif stop:
            details = {"reason": stop}
            yield event("incomplete", response={**response, "status": "incomplete", "incomplete_details": details})
        elif not cut:
            yield event("completed", response={**response, "status": "completed"})


class Anthropic(Provider):
    def connect(self, name):
        return AnthropicModel(name, provider=AnthropicProvider(api_key="test", base_url=self.origin))

    def error(self, why):
        status, kind, message = {
            "rate": (429, "rate_limit_error", "This request would exceed your organization's rate limit."),
            "overload": (529, "overloaded_error", "Overloaded"),
            "window": (400, "invalid_request_error", "prompt is too long: 200001 tokens > 200000 maximum"),
            "no room": (400, "invalid_request_error", "input length and `max_tokens` exceed context limit: 9 + 2 > 10"),
            "size": (413, "request_too_large", "Request exceeds the maximum allowed number of bytes."),
            "key": (401, "authentication_error", "invalid x-api-key"),
        }[why]
        return status, {"type": "error", "error": {"type": kind, "message": message}}

    def overload_event(self):
        return self.error("overload")[1]

    def events(self, pieces, stop, cut):
        message = {"id": f"msg_{uuid4().hex}", "type": "message", "role": "assistant", "model": "local", "content": []}
        yield {
            "type": "message_start",
            "message": {**message, "usage": {"input_tokens": TOKENS_IN, "output_tokens": 1}},
        }
        for index, piece in enumerate(pieces):
            if isinstance(piece, tuple):
                block = {"type": "tool_use", "id": f"toolu_{index}", "name": piece[0], "input": {}}
                deltas = [] if cut else [{"type": "input_json_delta", "partial_json": json.dumps(piece[1])}]
            elif isinstance(piece, Thought):
                block = {"type": "thinking", "thinking": "", "signature": ""}
                deltas = [{"type": "thinking_delta", "thinking": piece.text}]
                deltas.append({"type": "signature_delta", "signature": "c2lnbmVk"})
            else:
                block, deltas = {"type": "text", "text": ""}, [{"type": "text_delta", "text": piece}]
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            if cut and index == len(pieces) - 1:
                return
            yield {"type": "content_block_stop", "index": index}
        reason = stop or ("tool_use" if isinstance(pieces[-1], tuple) else "end_turn")
        yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": TOKENS_OUT}}
        yield {"type": "message_stop"}


class Google(Provider):
    def connect(self, name):
        return GoogleModel(name, provider=GoogleProvider(api_key="test", base_url=self.origin))

    def error(self, why):
        too_long = "The input token count (1048577) exceeds the maximum number of tokens allowed (1048576)."
        code, status, message = {
            "rate": (429, "RESOURCE_EXHAUSTED", "Resource has been exhausted (e.g. check quota)."),
            "overload": (503, "UNAVAILABLE", "The model is overloaded. Please try again later."),
            "window": (400, "INVALID_ARGUMENT", too_long),
            "key": (400, "INVALID_ARGUMENT", "API key not valid. Please pass a valid API key."),
        }[why]
        return code, {"error": {"code": code, "message": message, "status": status}}

    def overload_event(self):
        return self.error("overload")[1]

    def events(self, pieces, stop, cut):
        for index, piece in enumerate(pieces):
            if isinstance(piece, tuple):
                part = {"functionCall": {"name": piece[0], "args": piece[1]}, "thoughtSignature": "c2lnbmVk"}
            else:
                part = {"text": piece.text, "thought": True} if isinstance(piece, Thought) else {"text": piece}
            candidate, usage = {"content": {"role": "model", "parts": [part]}}, {"promptTokenCount": TOKENS_IN}
            if index == len(pieces) - 1 and not cut:
                candidate["finishReason"], usage["candidatesTokenCount"] = stop or "STOP", TOKENS_OUT
            yield {"candidates": [candidate], "usageMetadata": usage, "modelVersion": "local"}


PROVIDERS = {"chat": OpenAIChat, "responses": OpenAIResponses, "anthropic": Anthropic, "google": Google}
