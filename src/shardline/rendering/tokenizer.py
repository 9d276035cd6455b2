"""Loads and checks a model's tokenizer, and finds the tokens that end a response."""

from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from transformers import (
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from shardline.errors import UserError
from shardline.text import open_text, warn_rank0

ORDINARY_TEXT = "one two\nthree 4"


def load_tokenizer(path: str, template: str = "auto") -> PreTrainedTokenizerBase:
    """Loads from a folder or the hub. `template` is data.template, which may name a .jinja file."""
    if path.startswith(("/", ".")) and not Path(path).is_dir():
        raise UserError(f"There is no model folder {path}.")
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # the hub, JSON and the tokenizers library raise their own errors
        raise UserError(f"Cannot load the tokenizer of {path}, as a folder or a hub name: {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers builds this when files are missing
        raise UserError(f"{path} has no tokenizer: add its tokenizer.json.")

    if not preserves_ordinary_text(tokenizer):
        tokenizer = _prefer_tokenizer_json(tokenizer, path)
    if template.endswith(".jinja"):
        try:
            with open_text(Path(template)) as file:
                tokenizer.chat_template = file.read()
        except OSError as error:
            raise UserError(f"Cannot read data.template: {error}") from None
    return tokenizer


def _prefer_tokenizer_json(tokenizer: PreTrainedTokenizerBase, path: str) -> PreTrainedTokenizerBase:
    """Loads tokenizer.json as it is, if that helps. A wrong tokenizer_class overrides parts of it."""
    with suppress(Exception):  # there may be no tokenizer.json
        as_saved = PreTrainedTokenizerFast.from_pretrained(path)
        if preserves_ordinary_text(as_saved):
            warn_rank0(
                f"As {type(tokenizer).__name__}, the tokenizer of {path} garbles text. "
                "Its tokenizer.json does not, and is used as it is."
            )
            return as_saved
    return tokenizer


def preserves_ordinary_text(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether a few common words survive encoding and decoding. A tokenizer for one small task may fail."""
    return _round_trip(tokenizer, ORDINARY_TEXT).strip() == ORDINARY_TEXT


def garbled_form(tokenizer: PreTrainedTokenizerBase, text: str) -> str | None:
    """Returns what the tokenizer makes of a text if that changes characters or joins words, and else None.

    Whitespace may change otherwise, because a word-level tokenizer decodes with a space after every token.
    """
    decoded = _round_trip(tokenizer, text)
    words = text.split()
    decoded_words = decoded.split()
    word_ends = set(accumulate(map(len, words)))
    decoded_word_ends = set(accumulate(map(len, decoded_words)))
    if "".join(words) == "".join(decoded_words) and word_ends <= decoded_word_ends:
        return None
    return decoded


def _round_trip(tokenizer: PreTrainedTokenizerBase, text: str) -> str:
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def stop_ids(path: str, tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    """Returns every id that the tokenizer, the model's config or its generation config declares as an end."""
    config = PreTrainedConfig.get_config_dict(path)[0]
    text_config = config.get("text_config") or {}
    declarations = [tokenizer.eos_token_id, config.get("eos_token_id"), text_config.get("eos_token_id")]
    with suppress(OSError):  # many models have no generation config
        declarations.append(GenerationConfig.from_pretrained(path).eos_token_id)

    ids: set[int | None] = set()
    for declared in declarations:
        ids.update(declared if isinstance(declared, list) else [declared])
    return tuple(sorted(token for token in ids if token is not None))
