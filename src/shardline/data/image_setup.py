"""Turns a run's vision on: loads the processor, and checks that our tokens are the processor's own."""

from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from shardline.config.schema import Config, DataConfig
from shardline.data.image_store import ImageStore
from shardline.errors import UserError
from shardline.rendering import image_tags
from shardline.rendering.encoder import PromptEncoder
from shardline.rendering.image_processor import ImageProcessor
from shardline.rendering.pictures import DIGEST_BYTES, ImageInfo

TRIAL_IMAGE = ImageInfo("0" * 2 * DIGEST_BYTES, width=96, height=64)


class VisionSwitch:
    """Resolves `model.vision` while a run reads its data.

    Attributes:
        config: The run's config. Once vision is on, `model.vision` is true in it.
        store: The rank's images, or None while vision is off.
    """

    def __init__(self, config: Config, tokenizer: PreTrainedTokenizerBase) -> None:
        self.config = config
        self.store: ImageStore | None = None
        self._tokenizer = tokenizer
        if config.model.uses_vision:
            self.turn_on()

    @property
    def is_allowed(self) -> bool:
        return self.config.model.vision is not False

    def turn_on(self) -> None:
        config = self.config
        if self.store is None:
            self.store = open_image_store(config.model.path, config.data, self._tokenizer)
            self.config = replace(config, model=replace(config.model, vision=True))


def open_image_store(model_path: str, config: DataConfig, tokenizer: PreTrainedTokenizerBase) -> ImageStore:
    """Also gives `tokenizer` the processor's chat template, since a tokenizer's own may know only text."""
    if image_tags.READABLE_TAG in config.format:
        raise UserError("data.format cannot hold <image>. A prompt without it gets its images at its start.")
    processor = ImageProcessor.load(model_path, config.image_args)
    if type(processor.processor.tokenizer) is not type(tokenizer):
        # `load_tokenizer` replaces a tokenizer that garbles ordinary text. The processor needs that one too.
        processor.processor.tokenizer = tokenizer
    if processor.processor.chat_template and not config.template.endswith(".jinja"):
        tokenizer.chat_template = processor.processor.chat_template
    _check_tokens_match_processor(PromptEncoder(config, tokenizer, images=processor))
    return ImageStore(processor)


def _check_tokens_match_processor(encoder: PromptEncoder) -> None:
    """Refuses a processor that does more to a prompt than to expand each marker."""
    import PIL.Image

    processor = encoder.images
    assert processor is not None
    text = encoder.render(f"Look: {image_tags.tag_for(TRIAL_IMAGE)}What is it?")
    ids = encoder.encode([text])[0]
    picture = PIL.Image.new("RGB", (TRIAL_IMAGE.width, TRIAL_IMAGE.height), "grey")
    expected = processor.tokenize(image_tags.readable(text, processor.marker), picture)
    if ids not in (expected, encoder.bos + expected):
        raise UserError(
            f"{type(processor.processor).__name__} changes a prompt in other ways than by expanding "
            f"{processor.marker}, so this model cannot be trained on images."
        )
