"""A fork server's last import: it does once what each of its ranks would repeat."""

import gc

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

get_checkpoint_conversion_mapping("llama")  # compiles the renames of every family
gc.freeze()  # or a rank's first full collection walks, and so copies, all that was imported
gc.enable()
