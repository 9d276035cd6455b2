"""Tools, environments and agents that return images, and what the tests of them share."""

import base64
import io
import random
import zlib

import numpy as np

from support.tiny_vision import random_picture


def png(picture):
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def data_url(picture):
    return "data:image/png;base64," + base64.b64encode(png(picture)).decode()


def look(how: str):
    """Returns a picture.

    Args:
        how: In which form.
    """
    picture = random_picture(1)
    text = {"type": "text", "text": "a <|image_pad|> b"}
    return {
        "bare": picture,
        "blocks": [text, {"type": "image", "image": picture}],
        "array": {"screen": np.asarray(picture), "lives": 3},
        "data": [{"type": "image", "url": "https://images.invalid/a.png"}],
        "long": ["x" * 900, picture, "y" * 900],
        "damaged": [{"type": "image", "image": png(picture)[:-30]}],
        "thin": random_picture(1, 900, 1),
        "video": [{"type": "video", "video": "a.mp4"}],
    }[how]


class Gallery:
    """Shows a picture of one size in every turn. Which one depends on all that the policy has said."""

    def reset(self, seed, images):
        self.state = seed + sum(zlib.crc32(picture.tobytes()) for picture in images)
        return ["see", random_picture(self.state, 16, 16)]

    def step(self, response):
        self.state += zlib.crc32(response.encode())
        return random_picture(self.state, 16, 16), self.state % 5 / 4, self.state % 4 == 0


def camera() -> object:
    """Takes a picture, which is another one each time."""
    return random_picture(random.SystemRandom().getrandbits(30))


def image_part(picture):
    return {"type": "image_url", "image_url": {"url": data_url(picture)}}


async def screen_agent(client, prompt, images):
    """Adds a screen, and then replaces it with another of the same size, as agents for computers do."""
    messages = [{"role": "user", "content": prompt}]
    for screen in (random_picture(5), random_picture(6), None):
        reply = await client.chat.completions.create(model="policy", messages=messages)
        if screen is None:
            return images[0].width
        if len(messages) > 1:
            messages[2]["content"] = [image_part(screen)]
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        messages.append({"role": "user", "content": [image_part(screen)] if len(messages) == 2 else "And?"})
