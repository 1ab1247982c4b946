from django import forms, template
from django.utils.safestring import SafeString

from agentflow.inbox import unsent

register = template.Library()
register.filter(unsent.concealment)


@register.filter
def focused_if_wrong(field: forms.BoundField) -> SafeString:
    """A browser moves to the first field that asks for the focus, with no script."""
    if not field.errors:
        return SafeString(field)
    initial = field.as_hidden(only_initial=True) if field.field.show_hidden_initial else SafeString()
    return field.as_widget(attrs={"autofocus": True}) + initial
