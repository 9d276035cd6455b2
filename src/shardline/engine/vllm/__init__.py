"""The vLLM engine, which runs inside the ranks' own processes."""
