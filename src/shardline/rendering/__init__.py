"""Turns messages into token ids and back: chat templates and tool-call parsers."""
