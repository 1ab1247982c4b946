"""Signals, sent after commit. A receiver that raises harms no run."""

from django.dispatch import Signal

__all__ = ["response_answered", "response_requested", "run_finished"]

run_finished = Signal()
"""A top-level run completed, failed, was rejected or was cancelled. Argument: `run`."""

response_requested = Signal()
"""A question was asked or escalated. Argument: `pending`."""

response_answered = Signal()
"""A question was settled, by an answer or by its deadline. Argument: `pending`."""
