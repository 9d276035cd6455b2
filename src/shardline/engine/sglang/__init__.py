"""The SGLang engine, which runs either inside the ranks' own processes or in child processes."""
