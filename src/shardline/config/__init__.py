"""The settings of a run. Importing this package does not import torch.

`schema` declares every setting. `load` builds a `Config` in four steps: `syntax` reads files and overrides,
`compat.verl_config` translates verl's keys, `fields` converts each value to its setting's type, and
`checks` compares the settings with each other.
"""
