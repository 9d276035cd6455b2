"""A request as the scheduler and the KV cache see it.

The tokens of a sequence fall into three parts:

    | prefix                              | suffix                           | last token          |
    | shared by the samples of one prompt | cached in the sequence's pages   | not in the KV cache |

The last token is the input of the next decode step, which appends it to the suffix. A new sequence has an
empty suffix: its prefix is the prompt without the last token, so even its first token comes from a decode
step, and a prefill never has to compute logits.
"""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from shardline.engine.requests import RequestState
from shardline.rendering.types import ImageRef, TokenIds


@dataclass(eq=False)
class Prefix:
    """A prompt without its last token. It is prefilled and stored once for all of its samples."""

    ids: TokenIds
    # The images in `ids`. Two prefixes with equal ids are the same only if these are equal too.
    images: tuple[ImageRef, ...] = ()
    # Its pages in the prefix pool, in order. The list is empty while the prefix is not cached.
    pages: list[int] = field(default_factory=list)
    # The requests that have this prompt.
    requests: list[RequestState] = field(default_factory=list)


@dataclass(eq=False)
class Sequence:
    """One request, and where its keys and values are."""

    state: RequestState
    prefix: Prefix
    # How many of the prefix's tokens it begins with. That is all of them, unless a later turn has
    # rewritten the prompt.
    prefix_len: int
    # How many tokens of the suffix have their keys and values in `pages` or `saved_pages`.
    num_cached: int = 0
    # Its pages in the suffix pool, in order. The list is empty unless the sequence is running.
    pages: list[int] = field(default_factory=list)
    # What `PagePool.save` copied out of its pages, which it holds between two turns.
    saved_pages: list[Tensor] = field(default_factory=list)
    # The position of a sampled token minus its index. With M-RoPE, an image has fewer positions than tokens.
    position_shift: int = 0

    @property
    def ids(self) -> TokenIds:
        """All of its tokens: those of the request, then those sampled so far."""
        return np.concatenate([self.state.request.ids, self.state.ids], dtype=np.int32, casting="unsafe")

    @property
    def suffix_len(self) -> int:
        """The number of tokens between the prefix and the last token."""
        return len(self.state.request.ids) + len(self.state.ids) - 1 - self.prefix_len

    @property
    def tokens_left(self) -> int:
        """The number of tokens that may still be sampled."""
        return self.state.limit - len(self.state.ids)
