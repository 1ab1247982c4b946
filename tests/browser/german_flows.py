from decimal import Decimal
from typing import TypedDict

from agentflow import END, START, Graph, Guest, Review, register
from tests.bank.models import Account, Ledger

SUPPLIER = Guest("verkauf@kerf.example")


class Zahlung(TypedDict):
    betrag: Decimal


def pay(betrag):
    Ledger.objects.create(account=Account.objects.get(), amount=betrag)


zahlung = Graph("zahlung", Zahlung)
zahlung.add("release", Review("{betrag} € an Kerf zahlen?", edit=["betrag"], assign="Kasse", quorum=2, bulk=True))
zahlung.add("pay", pay, approval=Review("Stimmt der Betrag?", edit=["betrag"], assign=SUPPLIER))
zahlung.edge(START, "release", "pay", END)
register(zahlung)
