"""Measures prompts with images at start-up, without running the processor for every size of image.

An expansion takes milliseconds, and a large data set may have as many sizes as images. Most processors can
count an image's tokens by arithmetic. That count settles every prompt that is not close to the limit.
"""

from shardline.compat import private_api
from shardline.errors import UserError
from shardline.rendering import image_tags
from shardline.rendering.encoder import PromptEncoder
from shardline.rendering.image_processor import ImageProcessor

TRIAL_SIZES = ((64, 64), (640, 427), (300, 1100), (2000, 1500))
TOLERANCE = 16  # tokens for each image, such as those that frame it or merge with the text beside it


class LengthMeter:
    """Tells whether rendered prompts fit `limit`, for an encoder with images."""

    def __init__(self, encoder: PromptEncoder, limit: int) -> None:
        assert encoder.images is not None
        self.encoder = encoder
        self.processor: ImageProcessor = encoder.images
        self.limit = limit
        self._can_count = all(self._counts_correctly(*size) for size in TRIAL_SIZES)

    def length(self, text: str) -> int:
        """Counts a prompt's tokens: exactly near the limit, and by an estimate if it is far from it."""
        images = image_tags.images_in(text)
        counts = [self._count(image.width, image.height) for image in images] if self._can_count else []
        if counts and None not in counts:
            text_length = len(self.encoder.encode([image_tags.readable(text, "")])[0])
            estimate = text_length + sum(filter(None, counts))
            if abs(estimate - self.limit) > 2 * TOLERANCE * len(images):
                return estimate
        return len(self.encoder.encode([text])[0])

    def _count(self, width: int, height: int) -> int | None:
        return private_api.count_image_tokens(self.processor.processor, width, height)

    def _counts_correctly(self, width: int, height: int) -> bool:
        count = self._count(width, height)
        try:
            exact = len(self.encoder.encode_middle(self.processor.expansion(width, height).text))
        except UserError:
            return False
        return count is not None and abs(count - exact) <= TOLERANCE
