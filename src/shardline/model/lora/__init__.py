"""LoRA adapters on any parallel layout, stored in the PEFT format."""
