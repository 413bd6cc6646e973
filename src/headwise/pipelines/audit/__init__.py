"""Tracing the replies of a chat log to their documents."""
