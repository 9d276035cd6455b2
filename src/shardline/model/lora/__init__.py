"""LoRA adapters on any parallel layout, stored in PEFT's format.

`targets.py` finds the weights that an adapter can change, and `plan.py` describes one adapter without its
values. `adapter.py` holds and applies the values. `peft_format.py` reads and writes PEFT's folder, and
`peft_config.py` interprets the `adapter_config.json` in it.
"""
