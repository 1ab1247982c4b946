from django.urls import path

from agentflow.agents import ChatView
from project.urls import urlpatterns as demo
from tests.agents.chat.flows import AGENTS

urlpatterns = [
    *demo,
    *(
        path(f"{kind}/{protocol}{rest}", ChatView.as_view(graph=agent, protocol=protocol))
        for kind, agent in AGENTS.items()
        for protocol in ("vercel", "ag-ui")
        for rest in ("", "/<id>/stream")
    ),
]
