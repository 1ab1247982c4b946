"""The employee's page: a form, and how their purchases stand. Reviewers use agentflow's inbox."""

from decimal import Decimal
from uuid import uuid4

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required, permission_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.cache import never_cache

from agentflow import Conflict, Guest, InvalidState
from project.purchases.asking import ask_for
from project.purchases.flows import FINANCE_ABOVE
from project.purchases.models import Purchase

ALREADY_SENT = "This form has already made a purchase, with other details. To ask for this one too, send it again."


class PurchaseForm(forms.Form):
    item = forms.CharField(label="What to buy", max_length=100)
    amount = forms.DecimalField(label="Amount in dollars", min_value=Decimal("0.01"), max_digits=12, decimal_places=2)
    supplier = forms.CharField(max_length=100)
    supplier_email = forms.CharField(label="Supplier's email", widget=forms.TextInput({"inputmode": "email"}))
    quote = forms.FileField()
    form_key = forms.UUIDField(widget=forms.HiddenInput, initial=uuid4)

    def clean_amount(self) -> Decimal:
        """Reviews show a `Decimal` with the places that it has."""
        return Decimal(f"{self.cleaned_data['amount']:.2f}")

    def clean_supplier_email(self) -> str:
        """An address that `Guest` refuses would otherwise fail the run after everyone had approved."""
        try:
            return Guest(self.cleaned_data["supplier_email"]).email
        except InvalidState as error:
            raise forms.ValidationError(str(error)) from error


@never_cache
@login_required
@permission_required("purchases.add_purchase", raise_exception=True)  # customers have logins too
def purchases(request: HttpRequest) -> HttpResponse:
    form = PurchaseForm(request.POST, request.FILES) if request.method == "POST" else PurchaseForm()
    if form.is_valid():
        try:
            purchase = ask_for(request.user, **form.cleaned_data)
        except InvalidState as error:  # such as a quote past MAX_FILE_BYTES
            form.add_error(error.key if error.key in form.fields else None, str(error))
        except Conflict:
            form.add_error(None, ALREADY_SENT)
            form.data = {**request.POST.dict(), "form_key": uuid4()}
        else:
            messages.success(request, f"Purchase {purchase.pk} has gone to the buyers.")
            return redirect("purchases")
    mine = Purchase.objects.filter(requested_by=request.user.pk).order_by("-pk")[:20]
    return render(request, "purchases/purchases.html", {"form": form, "purchases": mine, "threshold": FINANCE_ABOVE})
