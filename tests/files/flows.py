import hashlib
import os
import signal
from dataclasses import dataclass
from typing import Annotated, TypedDict

from django import forms
from django.core.files.base import ContentFile
from django.core.files.uploadedfile import SimpleUploadedFile

from agentflow import END, START, File, Graph, Review, Wait, append, register


def pdf(content=b"quote", name="quote.pdf"):
    return SimpleUploadedFile(name, content, "application/pdf")


def read(file):
    with file.open() as content:
        return content.read()


@dataclass
class Line:
    what: str
    receipt: File | None = None


class Purchase(TypedDict, total=False):
    quote: File
    photos: list[File]
    terms: File | None
    lines: list[Line]
    secret: File
    notes: dict
    amount: int
    digest: str


def digest(quote: File) -> Purchase:
    with quote.open() as content:
        return {"digest": hashlib.file_digest(content, "sha256").hexdigest()}


purchase = Graph("files_purchase", Purchase, inputs=["quote", "photos", "terms", "lines", "secret", "notes", "amount"])
purchase.add(
    "check",
    Review("Buy this?", show=["notes"], edit=["quote", "photos", "terms", "lines", "amount"], assign="managers"),
)
purchase.add("digest", digest)
purchase.edge(START, "check", "digest", END)
register(purchase)


def order(**more):
    return {"quote": pdf(), "photos": [], "terms": None, "lines": [], "amount": 5, **more}


class QuoteForm(forms.Form):
    quote = forms.FileField()
    amount = forms.IntegerField()

    def clean_quote(self):
        if not self.cleaned_data["quote"].name.endswith(".pdf"):
            raise forms.ValidationError("Only a PDF will do.")
        return self.cleaned_data["quote"]


formed = Graph("files_formed", Purchase)
formed.add("check", Review("Buy this?", edit=["quote", "amount"], form=QuoteForm, assign="managers"))
formed.edge(START, "check", END)
register(formed)


class Papers(TypedDict, total=False):
    papers: Annotated[list[File], append]


delivery = Graph("files_delivery", Papers, inputs=[])
delivery.add("signed", Wait("papers"))
delivery.add("again", Wait("papers"))
delivery.edge(START, "signed", "again", END)
register(delivery)


def die(papers):
    os.kill(os.getpid(), signal.SIGKILL)


dying = Graph("files_dying", Papers)
dying.add("write", lambda: {"papers": [ContentFile(b"lost", "lost.txt")]})
dying.edge(START, "write")
dying.route("write", die, [END])
register(dying)
