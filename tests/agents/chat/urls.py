from django.urls import path

from agentflow.agents import ChatView
from project.urls import urlpatterns as demo
from tests.agents.chat.flows import AGENTS, TYPED

urlpatterns = [
    *demo,
    *(
        path(f"{kind}/{protocol}{rest}", ChatView.as_view(graph=agent, protocol=protocol))
        for kind, agent in [*AGENTS.items(), *((f"typed/{kind}", agent) for kind, agent in TYPED.items())]
        for protocol in ("vercel", "ag-ui")
        for rest in ("", "/<id>/stream")
    ),
]
