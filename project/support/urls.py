from django.urls import path

from project.support import views

app_name = "support"
urlpatterns = [path("", views.chat, name="chat")]
