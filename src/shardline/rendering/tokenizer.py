"""A model's tokenizer, and the tokens that end a response."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import (
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from shardline.errors import UserError
from shardline.text import open_text, warn_rank0

SAMPLE = "one two\nthree 4"


def load_tokenizer(path: str, template: str = "auto") -> PreTrainedTokenizerBase:
    """`template` is data.template, which may name a file."""
    if path.startswith(("/", ".")) and not Path(path).is_dir():
        raise UserError(f"There is no model folder {path}.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # the hub, JSON and the tokenizers library each have their own
        raise UserError(f"Cannot load the tokenizer of {path}, as a folder or a hub name: {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of missing files
        raise UserError(f"{path} has no tokenizer: add its tokenizer.json.")
    if not _gives_text_back(tokenizer):
        with suppress(Exception):  # there may be no tokenizer.json
            if _gives_text_back(as_saved := PreTrainedTokenizerFast.from_pretrained(path)):
                warn_rank0(
                    f"As {type(tokenizer).__name__}, the tokenizer of {path} garbles text. "
                    "Its tokenizer.json does not, and is used as it is."
                )
                tokenizer = as_saved
    if template.endswith(".jinja"):
        try:
            with open_text(Path(template)) as file:
                tokenizer.chat_template = file.read()
        except OSError as error:
            raise UserError(f"Cannot read data.template: {error}") from None
    return tokenizer


def _round_trip(tokenizer: Any) -> str:
    return tokenizer.decode(
        tokenizer.encode(SAMPLE, add_special_tokens=False), clean_up_tokenization_spaces=False
    )


def _gives_text_back(tokenizer: Any) -> bool:
    return _round_trip(tokenizer).strip() == SAMPLE


def require_faithful(tokenizer: PreTrainedTokenizerBase) -> None:
    """Rewards read the actor's responses as text."""
    if not _gives_text_back(tokenizer):
        raise UserError(
            f"The tokenizer of {tokenizer.name_or_path} does not give its text back: {SAMPLE!r} becomes "
            f"{_round_trip(tokenizer)!r}. Check tokenizer.json, and tokenizer_class in tokenizer_config.json."
        )


def stop_ids(path: str, tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    """Every id that the tokenizer, the model's config or its generation config declares as an end."""
    config = PreTrainedConfig.get_config_dict(path)[0]
    declared = [tokenizer.eos_token_id, config.get("eos_token_id")]
    declared.append((config.get("text_config") or {}).get("eos_token_id"))
    with suppress(OSError):  # many models have no generation config
        declared.append(GenerationConfig.from_pretrained(path).eos_token_id)
    ids = {token for entry in declared for token in (entry if isinstance(entry, list) else [entry])}
    return tuple(sorted(token for token in ids if token is not None))
