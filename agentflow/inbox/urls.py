from django.urls import path

from agentflow.inbox import guest, listing, reassigning, review, together

urlpatterns = [
    path("", listing.inbox, name="inbox"),
    path("together/", together.together, name="together"),
    path("guest/<str:pk>/", guest.review, name="guest"),
    path("<uuid:pk>/", review.review, name="review"),
    path("<uuid:pk>/reassign/", reassigning.reassign, name="reassign"),
]
