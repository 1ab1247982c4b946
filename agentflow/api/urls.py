from django.urls import path

from agentflow.api.views import events, files, history, messages, pending, runs, system

# Ids are matched as text, so that a malformed one gets our JSON 404 and not the host's page.
urlpatterns = [
    path("graphs/", system.Graphs.as_view(), name="api-graphs"),
    path("graphs/<str:name>/", system.Graph.as_view(), name="api-graph"),
    path("health/", system.Health.as_view(), name="api-health"),
    path("runs/", runs.Runs.as_view(), name="api-runs"),
    path("runs/<str:id>/", runs.Run.as_view(), name="api-run"),
    path("runs/<str:id>/checkpoints/", history.History.as_view(), name="api-history"),
    path("runs/<str:id>/events/", events.Events.as_view(), name="api-events"),
    path("runs/<str:id>/files/<str:file>/", files.RunFile.as_view(), name="api-run-file"),
    path("runs/<str:id>/pause/", runs.Pause.as_view(), name="api-pause"),
    path("runs/<str:id>/resume/", runs.Resume.as_view(), name="api-resume"),
    path("runs/<str:id>/retry/", runs.Retry.as_view(), name="api-retry"),
    path("runs/<str:id>/cancel/", runs.Cancel.as_view(), name="api-cancel"),
    path("runs/<str:id>/release/", runs.Release.as_view(), name="api-release"),
    path("runs/<str:id>/edit/", runs.Edit.as_view(), name="api-edit"),
    path("runs/<str:id>/erase/", runs.Erase.as_view(), name="api-erase"),
    path("checkpoints/<str:id>/", history.Checkpoint.as_view(), name="api-checkpoint"),
    path("checkpoints/<str:id>/fork/", history.Fork.as_view(), name="api-fork"),
    path("messages/", messages.Messages.as_view(), name="api-messages"),
    path("tags/", history.Tags.as_view(), name="api-tags"),
    path("pending/", pending.Questions.as_view(), name="api-questions"),
    path("pending/<str:id>/", pending.Question.as_view(), name="api-question"),
    path("pending/<str:id>/files/<str:file>/", files.QuestionFile.as_view(), name="api-question-file"),
    path("pending/<str:id>/answer/", pending.Answer.as_view(), name="api-answer"),
    path("pending/<str:id>/claim/", pending.Claim.as_view(), name="api-claim"),
    path("pending/<str:id>/unclaim/", pending.Unclaim.as_view(), name="api-unclaim"),
    path("pending/<str:id>/reassign/", pending.Reassign.as_view(), name="api-reassign"),
]
