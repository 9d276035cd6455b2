"""Proposes draft tokens for speculative decoding, by looking up n-grams.

If a sequence ends in "the total is", and those tokens were last followed by "72", then "72" is the draft.
The samples of a prompt tend to repeat the prompt and each other, so they share one table of n-grams.
"""

from array import array
from weakref import WeakKeyDictionary

from shardline.engine.builtin.sequence import Prefix, Sequence

NGRAM_SIZES = (4, 2, 1)  # the longest n-gram that has been seen before decides
MAX_NGRAM_SIZE = max(NGRAM_SIZES)

NgramTable = dict[tuple[int, ...], int]  # the token that last followed each n-gram


class NgramProposer:
    """Keeps a table of n-grams for each prompt, for as long as the prompt's `Prefix` lives."""

    def __init__(self) -> None:
        self.tables = WeakKeyDictionary[Prefix, NgramTable]()
        # How many of a sequence's sampled tokens are in its table already.
        self.num_indexed = WeakKeyDictionary[Sequence, int]()

    def propose(self, sequence: Sequence, num_draft_tokens: int) -> list[int]:
        """Returns exactly `num_draft_tokens` tokens that may follow the sequence."""
        state = sequence.state
        table = self._table_of(sequence.prefix)
        _index_ngrams(table, state.ids, start=self.num_indexed.get(sequence, 0))
        self.num_indexed[sequence] = len(state.ids)

        context = [*state.request.ids[-MAX_NGRAM_SIZE:].tolist(), *state.ids[-MAX_NGRAM_SIZE:]]
        for _ in range(num_draft_tokens):
            context.append(_predict_next(table, context))
        return context[-num_draft_tokens:]

    def _table_of(self, prefix: Prefix) -> NgramTable:
        if prefix not in self.tables:
            table: NgramTable = {}
            # Only the text after the last image is indexed, because a placeholder must not become a draft.
            text_start = prefix.images[-1].end if prefix.images else 0
            _index_ngrams(table, prefix.ids.tolist(), start=text_start)
            for state in prefix.requests:
                _index_ngrams(table, state.ids, start=0)
            self.tables[prefix] = table
        return self.tables[prefix]


def _index_ngrams(table: NgramTable, ids: "list[int] | array[int]", start: int) -> None:
    """Records each token from `start` on as the successor of the n-grams before it."""
    for index in range(start, len(ids)):
        for size in NGRAM_SIZES:
            if size <= index:
                table[tuple(ids[index - size : index])] = ids[index]


def _predict_next(table: NgramTable, context: list[int]) -> int:
    for size in NGRAM_SIZES:
        token = table.get(tuple(context[-size:]))
        if token is not None:
            return token
    return context[-1]  # the row is computed anyway, so any draft is better than none
