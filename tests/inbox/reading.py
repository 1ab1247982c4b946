"""Reads a page as a person does, and sends its form back as a browser does."""

import re
from html.parser import HTMLParser

VOID = {"input", "br", "link", "meta", "img"}


class Page(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.fields, self.elements, self._texts, self._open = {}, [], {}, []
        self.feed(response.content.decode())

    def text(self, id="content"):
        return " ".join(" ".join(self._texts[id]).split())

    def has(self, id):
        return id in self._texts

    def all(self, tag):
        return [attrs for name, attrs in self.elements if name == tag]

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.elements.append((tag, attrs))
        self._texts.setdefault(attrs.get("id"), [])
        if (
            tag == "input"
            and "name" in attrs
            and (attrs.setdefault("type", "text") != "checkbox" or "checked" in attrs)
        ):
            self.fields[attrs["name"]] = re.sub("[\r\n]", "", attrs.get("value", "on" * (attrs["type"] == "checkbox")))
        elif tag == "option" and self._open[-1][0] == "select":
            name = self._open[-1][1]["name"]
            if name not in self.fields or "selected" in attrs:
                self.fields[name] = attrs["value"]
        if tag not in VOID:
            self._open.append((tag, attrs))

    def handle_endtag(self, tag):
        while any(name == tag for name, _ in self._open) and self._open.pop()[0] != tag:
            pass

    def handle_data(self, data):
        for _, attrs in self._open:
            self._texts[attrs.get("id")].append(data)
        if self._open and self._open[-1][0] == "textarea":
            text = re.sub("\r\n?|\n", "\r\n", data.removeprefix("\n"))
            self.fields[self._open[-1][1]["name"]] = text.replace("\x00", "\ufffd")

    def links(self):
        return [link["href"] for link in self.all("a") if "href" in link]

    def button(self, name):
        return next(button["value"] for button in self.all("button") if button.get("name") == name)


def read(client, url, **query):
    response = client.get(url, query or None)
    assert response.status_code == 200
    return Page(response)


def typed(page, values=None, **others):
    """The page's form, with some of its state fields typed over."""
    return page.fields | {f"value-{name}": text for name, text in (values or {}).items()} | others
