"""One graph that takes a secret through every feature, for this process and for a cluster."""

from typing import Annotated, TypedDict

from agentflow import END, START, Answer, Graph, Guest, Limit, Retry, Review, Secret, Wait, append, register

GUEST = Guest("ann@clinic.example")


class Referral(TypedDict, total=False):
    patient: str
    diagnosis: Secret[str]
    findings: Secret[list[str]]
    finding: Secret[str]
    notes: Annotated[Secret[list[str]], append]
    letter: Secret[str]
    result: Secret[str]
    answer: Answer


class Letter(TypedDict, total=False):
    about: Secret[str]
    text: Secret[str]


letter = Graph("letter", Letter)
letter.add("write", lambda about: {"text": f"About {about}"})
letter.edge(START, "write", END)

referral = Graph("referral", Referral, inputs=["patient", "diagnosis"])


def unbook(diagnosis):
    assert diagnosis


@referral.step(retry=Retry(2, delay=0), undo=unbook, limits=[Limit("lab", concurrency=5, key=lambda patient: patient)])
def book(diagnosis, ctx):
    findings = ctx.once("lab", lambda: [f"{diagnosis} a", f"{diagnosis} b"])
    ctx.emit("Booked")
    if ctx.attempt == 1:
        raise ConnectionError
    return {"findings": findings}


referral.add("note", lambda finding: {"notes": [finding]})
referral.add("letter", letter, takes={"about": "diagnosis"}, gives={"text": "letter"})
referral.add(
    "sign",
    Review(
        "Refer {patient}?",
        show=["notes", "letter"],
        edit=["diagnosis"],
        assign=lambda: ["doctors", GUEST],
        quorum=2,
        into="answer",
        remind=[60],
        bulk=True,
    ),
)
referral.add("reply", Wait("result"))
referral.edge(START, book)
referral.map(book, "note", over="findings", item="finding", join="letter")
referral.edge("note", "letter", "sign", "reply", END)
register(referral)
