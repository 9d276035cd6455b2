"""Builds an episode's first prompt from the row's prompt and the text that `reset` returns."""

import logging

from shardline.agent.trajectory import Trajectory
from shardline.config.schema import DataConfig
from shardline.rendering import image_tags
from shardline.rendering.renderer import Renderer
from shardline.rendering.strict_json import replace_surrogates
from shardline.rendering.types import Content, Schema

MIN_RESET_TOKENS = 16  # This much of the text stays, even if the row's prompt alone reaches the limit.

log = logging.getLogger(__name__)


class PromptTooLong(Exception):
    """The text from `reset` does not fit, and `data.overlong` forbids cutting it."""


class PromptBuilder:
    """Applies the limits on prompts to episodes. It warns of each kind of cut once."""

    def __init__(self, renderer: Renderer, config: DataConfig) -> None:
        self.renderer = renderer
        self.config = config
        self.warnings: set[str] = set()

    def begin(self, trajectory: Trajectory, reset_text: str, tools: list[Schema]) -> None:
        """Starts the trajectory's conversation."""
        content = trajectory.row_content
        if reset_text:
            reset_text = self._fit(trajectory, reset_text, tools)
            content = _append(content, self.renderer.escape(reset_text))
        encoded = self.renderer.encode_prompt(content, tools)
        if len(encoded.ids) >= trajectory.max_context_tokens:
            self._warn_once(
                "With their tools, some prompts fill the model's context of "
                f"{trajectory.max_context_tokens} tokens, so their beginning is cut off. "
                "Shorten the prompts or the tools' descriptions."
            )
        trajectory.begin(content, tools, encoded)

    def _fit(self, trajectory: Trajectory, text: str, tools: list[Schema]) -> str:
        """Cuts out the middle of the text, if it takes the row's prompt past `data.max_prompt_tokens`."""
        limit = self.config.max_prompt_tokens
        # The tools' schemas do not count in deciding whether a prompt is too long, as for any other row.
        budget = max(limit - len(trajectory.prompt.ids), MIN_RESET_TOKENS)
        image_tokens = self._count_image_tokens(text)
        if image_tokens > budget:
            raise PromptTooLong(
                f"The images from reset have {image_tokens:,} tokens, which makes the prompt longer than "
                f"data.max_prompt_tokens={limit}. Raise the limit, or shrink the images with data.image_args."
            )
        if self._shorten(text, budget) == replace_surrogates(text):  # Nothing had to be cut.
            return text

        problem = f"The text from reset makes a prompt longer than data.max_prompt_tokens={limit}."
        if self.config.overlong == "error":
            raise PromptTooLong(f"{problem} Raise the limit, or choose another data.overlong.")
        self._warn_once(f"{problem} Such texts are cut in the middle. Raise the limit to keep them whole.")
        # A text that is cut anyway also makes room for the schemas, unless too little of it would be left.
        budget_with_tools = limit - len(self.renderer.encode_prompt(trajectory.row_content, tools).ids)
        has_room = budget_with_tools >= MIN_RESET_TOKENS + image_tokens
        return self._shorten(text, budget_with_tools if has_room else budget)

    def _count_image_tokens(self, text: str) -> int:
        if self.renderer.encoder.images is None:
            return 0
        tags = "".join(map(image_tags.tag_for, image_tags.images_in(text)))
        return len(self.renderer.encode_rendered(tags))

    def _shorten(self, text: str, max_tokens: int) -> str:
        """Like `Renderer.truncate_middle`, but it counts a special token as the tokens that spell it out."""
        target = max_tokens
        while True:
            shortened = self.renderer.truncate_middle(text, target)
            num_tokens = len(self.renderer.encode_rendered(self.renderer.escape(shortened)))
            if num_tokens <= max_tokens or target <= 1:
                return shortened
            target = max(1, min(target - 1, target * max_tokens // num_tokens))

    def _warn_once(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.add(message)
            log.warning(message)


def _append(content: Content, text: str) -> Content:
    if isinstance(content, str):
        return content + text
    *earlier, last = content
    return [*earlier, last | {"content": (last["content"] or "") + text}]
