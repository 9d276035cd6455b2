"""The run folder, saving, resuming and exporting.

`folder.py` claims the run folder, and `changes.py` decides whether the run in it may be resumed. `saving.py`
saves and loads checkpoints, whose files `archive.py` defines. `export.py` and `best.py` produce Hugging Face
folders, with the help of `description.py` and `writer.py`.
"""
