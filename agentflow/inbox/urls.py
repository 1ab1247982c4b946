from django.urls import path

from agentflow.inbox import listing, review

urlpatterns = [
    path("", listing.inbox, name="inbox"),
    path("<uuid:pk>/", review.review, name="review"),
    path("<uuid:pk>/reassign/", review.reassign, name="reassign"),
]
