"""Each member of staff has one conversation with the support agent."""

from django import forms
from django.contrib.admin.views.decorators import staff_member_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from agentflow import ThreadBusy, runs
from agentflow.models import Run
from project.support.flows import MODEL_NAME, SCRIPTED_NOTICE, support, thread_of


class MessageForm(forms.Form):
    prompt = forms.CharField(label="Message", max_length=2000, widget=forms.TextInput({"size": 60, "autofocus": True}))


@staff_member_required
def chat(request: HttpRequest) -> HttpResponse:
    thread = thread_of(request.user)
    run = Run.objects.filter(graph=support.name, thread=thread, parent=None).order_by("created_at").last()
    form = MessageForm(request.POST or None)
    if form.is_valid():
        if_busy = "replace" if run and run.status == "failed" else "reject"
        try:
            runs.start(support, form.cleaned_data, thread=thread, by=request.user, if_busy=if_busy)
        except ThreadBusy:
            form.add_error(
                "prompt", "The agent is still busy with your last message. Send this one when it has answered."
            )
        else:
            return redirect("support:chat")
    context = {
        "title": "Support agent",
        "notice": f"The model is {MODEL_NAME}." if MODEL_NAME else SCRIPTED_NOTICE,
        "run": run,
        "conversation": run.state.get("messages", []) if run else [],
        "is_working": run is not None and run.status in ("queued", "running") and not form.is_bound,
        "form": form,
    }
    return render(request, "support/chat.html", context)
