"""Serves an agent to a stock chat front end."""
