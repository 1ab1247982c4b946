from django.urls import path

from agentflow.inbox import downloads, guest, listing, reassigning, review, together

urlpatterns = [
    path("", listing.inbox, name="inbox"),
    path("together/", together.together, name="together"),
    path("guest/<str:pk>/", guest.review, name="guest"),
    path("guest/<str:pk>/files/<str:id>/", guest.file, name="guest-file"),
    path("<uuid:pk>/", review.review, name="review"),
    path("<uuid:pk>/files/<str:id>/", downloads.review_file, name="file"),
    path("<uuid:pk>/reassign/", reassigning.reassign, name="reassign"),
]
