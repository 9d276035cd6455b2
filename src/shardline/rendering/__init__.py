"""Turns messages into token ids and back: chat templates and tool-call parsers.

`ChatTemplate` applies a template. `PromptEncoder` uses it for the prompts of the data files, and `Renderer`
for multi-turn episodes. A `Conversation` holds the messages and the tokens of one episode.
"""
