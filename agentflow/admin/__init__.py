"""Runs, responses and tags in the admin. They are added to the default site when this module is imported."""

from django.contrib import admin as _admin

from agentflow.admin.registration import register
from agentflow.admin.row_page import RunsMixin

__all__ = ["RunsMixin", "register"]

register(_admin.site)
