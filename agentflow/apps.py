from django.apps import AppConfig
from django.utils.module_loading import autodiscover_modules
from django.utils.translation import gettext_lazy as _


class AgentflowConfig(AppConfig):
    name = "agentflow"
    verbose_name = _("Workflows")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from django_q.signals import post_spawn

        from agentflow import checks  # noqa: F401
        from agentflow.engine.commands import deleting
        from agentflow.engine.worker import sweeper
        from agentflow.models import deletion

        deletion.requested.connect(deleting.delete)
        post_spawn.connect(sweeper.start_sweeper, dispatch_uid="agentflow")
        autodiscover_modules("flows")
