"""Runs, responses and tags in the admin. They are added to the default site when this module is imported."""

from django.contrib import admin as _admin

from agentflow.admin.registration import register

__all__ = ["register"]

register(_admin.site)
