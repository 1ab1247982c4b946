from django.contrib.auth.views import LoginView, LogoutView
from django.urls import path

from agentflow.agents import ChatView
from project.support import views
from project.support.flows import support

messages = ChatView.as_view(graph=support)

app_name = "support"
urlpatterns = [
    path("", views.chat, name="chat"),
    path("login/", LoginView.as_view(template_name="support/login.html", next_page="support:chat"), name="login"),
    path("logout/", LogoutView.as_view(next_page="support:login"), name="logout"),
    path("messages", messages, name="messages"),
    path("messages/<id>/stream", messages),
]
