"""What the SGLang and vLLM engines have in common.

Both libraries bring their own model, KV cache and scheduler. `ServingEngine` adapts one to the `Engine`
interface. It drives a `Backend`, which holds all calls into the library, and a `Dispatcher`, which turns
the rollout's requests into the backend's jobs.
"""
