"""Applies a chat template to messages whose text holds image tags."""

from collections.abc import Callable

from shardline.errors import UserError
from shardline.rendering import image_tags
from shardline.rendering.image_processor import ImageProcessor
from shardline.rendering.pictures import ImageInfo
from shardline.rendering.types import Message

Render = Callable[[list[Message]], str]


class ImageTemplate:
    """Gives the template typed parts, and puts the tags back where it has written its markers."""

    def __init__(self, processor: ImageProcessor) -> None:
        self.processor = processor

    def render(self, messages: list[Message], render: Render) -> str:
        """Returns `render(messages)` with a tag for each image. The messages' text must hold no marker."""
        tags = [image_tags.tag_for(image) for message in messages for image in _images_of(message)]
        if not tags:
            return render(messages)

        # Many templates read typed parts only from the user, and take a tool's result as plain text.
        # So try parts in all messages, then only in the user's, and then in none. A message without parts
        # gets its markers written into its text.
        all_roles = {message["role"] for message in messages}
        problem: UserError | None = None
        for roles_with_parts in (all_roles, {"user"}, set()):
            try:
                text = render([self._convert(message, roles_with_parts) for message in messages])
            except UserError as error:
                problem = problem or error
                continue
            first, *pieces = text.split(self.processor.marker)
            if len(pieces) == len(tags):
                return first + "".join(tag + piece for tag, piece in zip(tags, pieces, strict=True))
        marker = self.processor.marker
        raise problem or UserError(f"the chat template does not write one {marker} for each image.")

    def _convert(self, message: Message, roles_with_parts: set[str]) -> Message:
        if not _images_of(message):
            return message
        if message["role"] not in roles_with_parts:
            return message | {
                "content": image_tags.readable(message["content"], self.processor.framed_marker)
            }
        parts = [
            {"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image"}
            for piece in image_tags.split(message["content"])
        ]
        return message | {"content": parts}


def _images_of(message: Message) -> list[ImageInfo]:
    return image_tags.images_in(message.get("content"))
