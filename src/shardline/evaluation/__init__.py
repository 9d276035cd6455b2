"""Evaluation without training: `--validate` and `shardline.evaluate`.

`source.py` finds the weights that `model.path` stands for, `job.py` runs the validation, and `folder.py`
saves the results.
"""
