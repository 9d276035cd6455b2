"""A fork server's first import: it stops the garbage collector until `support.warm` starts it again."""

import gc

gc.disable()
