"""A server on loopback that speaks OpenAI's streaming chat protocol from a script."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class OpenAIServer(ThreadingHTTPServer):
    """Each of `replies` answers one request. It is a function of the handler, such as `stream` and `refuse` make."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.replies = []
        self.requests = []
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(self.body)
        self.server.replies.pop(0)(self)

    def log_message(self, *arguments):
        pass

    def begin(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def chunk(self, text):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(text.encode()), text.encode()))

    def event(self, **fields):
        event = {"id": "r", "object": "chat.completion.chunk", "created": 1, "model": self.body["model"], **fields}
        self.chunk(f"data: {json.dumps(event)}\n\n")

    def delta(self, finish_reason=None, **delta):
        self.event(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])


def stream(*pieces, usage=(1000, 100), finish="stop"):
    """A piece is text, a (tool, arguments) pair, or a function to call at that point."""

    def reply(handler):
        handler.begin()
        for index, piece in enumerate(pieces):
            if callable(piece):
                piece()
            elif isinstance(piece, str):
                handler.delta(content=piece)
            else:
                name, text = piece[0], json.dumps(piece[1])
                first = {"index": index, "id": f"call{index}", "type": "function"}
                handler.delta(tool_calls=[{**first, "function": {"name": name, "arguments": text[:3]}}])
                handler.delta(tool_calls=[{"index": index, "function": {"arguments": text[3:]}}])
        if finish:
            handler.delta(finish)
            if usage:
                tokens = {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
                handler.event(choices=[], usage=tokens)
            handler.chunk("data: [DONE]\n\n")
        handler.chunk("")

    return reply


def refuse(status, code="error", **headers):
    def reply(handler):
        body = json.dumps({"error": {"message": "No.", "type": code, "code": code}}).encode()
        handler.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **headers}.items():
            handler.send_header(name.replace("_", "-"), str(value))
        handler.end_headers()
        handler.wfile.write(body)

    return reply


def break_off(text, *, hang=False):
    """Sends some text and then drops the connection, at once or when the server closes."""

    def reply(handler):
        handler.begin()
        handler.delta(content=text)
        if hang:
            handler.server.closing.wait(60)
        handler.close_connection = True

    return reply


def respond(*items):
    """Streams whole output items in OpenAI's other protocol, which "openai:..." models speak."""

    def reply(handler):
        def send(kind, **fields):
            handler.chunk(f"data: {json.dumps({'type': f'response.{kind}', 'sequence_number': 0, **fields})}\n\n")

        response = {"id": "resp_1", "object": "response", "created_at": 1, "model": handler.body["model"], "output": []}
        handler.begin()
        send("created", response={**response, "status": "in_progress"})
        for index, item in enumerate(items):
            send("output_item.added", output_index=index, item={**item, "content": []})
            for part in item.get("content", ()):
                send("output_text.delta", output_index=index, content_index=0, item_id=item["id"], delta=part["text"])
            send("output_item.done", output_index=index, item=item)
        usage = {"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100}
        send("completed", response={**response, "status": "completed", "output": items, "usage": usage})
        handler.chunk("")

    return reply
