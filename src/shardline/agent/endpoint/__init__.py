"""The HTTP endpoint through which users' agents reach the policy, on the loopback address.

`server.py` receives a request, and the module of its API translates it into a `TurnRequest` for the episode's
`Channel`. The same module translates the policy's reply back:

    /v1/chat/completions   chat.py
    /v1/responses          responses.py
    /v1/messages           messages.py (Anthropic)

`fields.py` reads the JSON of requests, `api.py` has what the three APIs share, and `keys.py` finds the
episode that a request belongs to. Only `server.py` needs aiohttp.
"""
