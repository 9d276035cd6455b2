"""Images from tools, environments, MCP servers and agents, with an engine that follows a script."""

import base64
import json
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from shardline.agent.endpoint.server import Endpoint
from shardline.agent.start import Agent
from shardline.config.load import from_dict
from shardline.config.user_objects import UserObjects
from shardline.data.image_setup import open_image_store
from shardline.data.prompts import load_prompts
from shardline.data.sources import ReadOptions
from shardline.engine.interface import SamplingParams
from shardline.errors import StepFailed
from shardline.parallel.mesh import Mesh
from shardline.rendering import image_tags
from shardline.rendering.renderer import Renderer
from shardline.rendering.tokenizer import load_tokenizer
from shardline.rollout.carried import GroupState
from shardline.rollout.rounds import RoundRunner
from support.agents import ScriptedEngine, call, tool_results
from support.endpoint import KEY, POLICY, ScriptedChannel, post
from support.image_agents import Gallery, data_url, look, png
from support.tiny_vision import random_picture

ROW = {"prompt": "Go <image>", "images": [random_picture(0)]}


class RecordingEngine(ScriptedEngine):
    def run(self, feed):
        self.requests = []
        poll = feed.poll

        def recording_poll(*arguments):
            requests, cancelled = poll(*arguments)
            self.requests += requests
            return requests, cancelled

        feed.poll = recording_poll
        super().run(feed)


def play(model, texts, keys=None, rows=(ROW,), template=None, **given):
    """Returns the samples, the engine's requests and the store."""
    config = from_dict({"agent.tools": [] if "agent.function" in (keys or {}) else ["given"], **(keys or {})})
    tokenizer = load_tokenizer(model)
    store = open_image_store(model, config.data, tokenizer)
    tokenizer.chat_template = template or tokenizer.chat_template
    mesh = Mesh(config.parallel)
    prompts = load_prompts(["<data>"], config.data, tokenizer, mesh, ReadOptions({"<data>": rows}), store)
    renderer = Renderer(prompts.encoder, (tokenizer.eos_token_id,))
    engine = RecordingEngine(tokenizer, [text + "</s>" for text in texts])
    sampling = SamplingParams(900, stop_ids=renderer.stop_ids)
    groups = [GroupState(prompts.prompt(index, index)) for index in range(len(rows))]
    with closing(Agent(config, UserObjects(**given), renderer, 4000, False, images=store)) as agent:
        rounds = RoundRunner("training", 0, 1, sampling, engine, mesh, id)
        samples = rounds.generate(groups, len(groups), agent, len(groups)).batch.samples
    store.prompts = prompts  # The store reads the rows' images for as long as these are alive.
    if len(samples) == 1:
        assert_trained_as_sampled(samples[0], engine.requests)
    return samples, engine.requests, store


def assert_trained_as_sampled(sample, requests):
    """Each turn is trained after the ids and the images that the engine had for it."""
    contexts = []
    for sequence in sample.sequence.unforked():
        ids = np.concatenate([sequence.prompt, sequence.continuation]).tolist()
        mask = np.pad(sequence.loss_mask, (len(sequence.prompt) - 1, 0))
        for last in np.flatnonzero(np.diff(mask.astype(int), prepend=0) == 1):
            contexts.append((ids[: last + 1], tuple(image for image in sequence.images if image.end <= last)))
    assert contexts == [(request.ids.tolist(), request.images) for request in requests]


def pixels_of(request, store):
    return [store.picture(image.digest).tobytes() for image in request.images]


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_a_tools_image_gets_the_tokens_that_the_processor_gives_the_whole_conversation(tiny_vision, family):
    turn = call("look", '{"how": "bare"}')
    [sample], requests, store = play(tiny_vision(family), [turn, "ok"], tools=[look])
    processor = store.processor.processor
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Go "}, {"type": "image"}]},
        {"role": "assistant", "content": turn},
        {"role": "tool", "content": [{"type": "image"}]},
    ]
    text = processor.apply_chat_template(messages, tools=sample.prompt.tools, add_generation_prompt=True)
    pictures = [random_picture(0), random_picture(1)]
    expected = processor(text=[text], images=[pictures], add_special_tokens=False)["input_ids"][0]
    assert requests[1].ids.tolist() == list(expected)
    assert pixels_of(requests[1], store) == [picture.tobytes() for picture in pictures]
    assert sample.episode.messages[2]["images"] == [sample.images[0].digest]


def test_every_form_of_a_result(tiny_vision, tmp_path):
    (tmp_path / "verl_tool.py").write_text(
        "from verl.tools.function_tool import function_tool\n"
        "from verl.tools.schemas import ToolResponse\n"
        "from support.tiny_vision import random_picture\n"
        "@function_tool\ndef zoom():\n"
        "    '''Zooms.'''\n    return ToolResponse(text='near', image=[random_picture(1)])\n"
    )
    forms = ("blocks", "array", "data", "long")
    turn = "".join(call("look", json.dumps({"how": how})) for how in forms) + call("zoom")
    keys = {"agent.tools": ["support.image_agents:look", str(tmp_path / "verl_tool.py")]}
    # Like Qwen2.5's, this template can only add a tool's result to a string.
    template = load_tokenizer(tiny_vision("qwen3_vl")).chat_template.replace(
        "{% if m.content is string %}",
        "{% if m.role == 'tool' %}{{ '' + m.content }}{% elif m.content is string %}",
    )
    [sample], requests, store = play(
        tiny_vision("qwen3_vl"), [turn, "ok"], keys | {"agent.max_output_tokens": 80}, template=template
    )
    blocks, array, data, long, verl = tool_results(sample)
    assert (blocks, array, verl) == ("a <|image_pad|> b<image>", "screen: <image>\nlives: 3", "<image>near")
    assert json.loads(data)[0]["type"] == "image"
    assert long.count("x<image>y") == 1 and len(long) < 100
    last = requests[1]
    assert pixels_of(last, store)[1:] == [random_picture(1).tobytes()] * 4
    assert (last.ids == store.processor.placeholder_id).sum() == sum(i.num_placeholders for i in last.images)
    tokenizer = store.processor.processor.tokenizer
    assert {tokenizer.decode(last.ids[image.start - 1]) for image in last.images} == {"<|vision_start|>"}


@pytest.mark.parametrize(
    ("how", "message"), [("damaged", "damaged"), ("thin", "900 x 1"), ("video", "video")]
)
def test_an_unusable_result_is_a_failure_of_the_users_code(tiny_vision, how, message):
    with pytest.raises(StepFailed, match=f"(?s)row 0.*{message}"):
        play(tiny_vision("qwen3_vl"), [call("look", json.dumps({"how": how}))], tools=[look])


def test_episodes_with_equal_ids_and_other_images_share_no_prefill(tiny_vision):
    keys = {"agent.tools": [], "agent.max_turns": 2}
    rows = [{"prompt": "Go", "image": random_picture(seed)} for seed in (0, 1)]
    _, requests, _ = play(tiny_vision("gemma3"), ["a", "b"], keys, rows, environment=Gallery)
    first, second = [request for request in requests if len(request.images) == 2]
    assert first.ids.tolist() == second.ids.tolist() and first.ids is not second.ids
    assert not set(first.images) & set(second.images)
    with pytest.raises(StepFailed, match=r"Row 0: The images from reset .*data\.max_prompt_tokens=20"):
        keys["data.max_prompt_tokens"] = 20
        play(tiny_vision("smolvlm"), ["a"], keys, [{"prompt": "Go"}], environment=BigGallery)


class BigGallery(Gallery):
    def reset(self):
        return [random_picture(seed) for seed in range(4)]


def test_a_template_that_rewrites_the_history_keeps_each_image_whole(tiny_vision):
    model = tiny_vision("gemma3")
    # It shows only the first character of earlier answers, which moves every later image.
    template = load_tokenizer(model).chat_template.replace(
        "{% if m.content is string %}",
        "{% if m.role == 'assistant' and loop.revindex > 2 %}-{% elif m.content is string %}",
    )
    keys = {"agent.tools": [], "agent.max_turns": 4}

    class Endless(Gallery):
        def step(self, response):
            return *super().step(response)[:2], False

    [sample], requests, _ = play(
        model, ["one", "two", "three", "four"], keys, template=template, environment=Endless
    )
    assert len(sample.forks) == 2 and [len(request.images) for request in requests] == [2, 3, 4, 5]


def test_an_agent_that_swaps_an_image_forks_where_that_image_begins(tiny_vision):
    keys = {"agent.function": "support.image_agents:screen_agent"}
    [sample], requests, store = play(tiny_vision("qwen3_vl"), ["a", "b", "c"], keys)
    row, first, second = [random_picture(seed).tobytes() for seed in (0, 5, 6)]
    assert [pixels_of(request, store) for request in requests] == [[row], [row, first], [row, second]]
    assert store.is_in_data(requests[0].images[0].digest)
    assert [fork.prefix_length for fork in sample.forks] == [requests[1].images[1].start]
    assert sample.episode.score == ROW["images"][0].width


SERVER = '''
from mcp.server.mcpserver import MCPServer
from mcp.types import CallToolResult, ImageContent, TextContent
server = MCPServer("pictures")

@server.tool()
def show() -> CallToolResult:
    """Shows pictures."""
    images = [ImageContent(data=data, mime_type="image/png") for data in ("{data}", "AA==")]
    return CallToolResult(content=[TextContent(text="here"), *images])

server.run()
'''


def test_an_mcp_servers_image(tiny_vision, tmp_path):
    script = tmp_path / "server.py"
    script.write_text(SERVER.replace("{data}", base64.b64encode(png(random_picture(1))).decode()))
    keys = {"agent.tools": [], "agent.servers": [f"{sys.executable} {script}"]}
    [sample], requests, store = play(tiny_vision("llava"), [call("show"), "ok"], keys)
    assert tool_results(sample)[0].startswith("here\n<image>\n[The result has an image that cannot be shown")
    assert pixels_of(requests[1], store)[1] == random_picture(1).tobytes()


def bodies_with(url):
    """A question with an image, and a tool's result with one, in each API."""
    chat_image = {"type": "image_url", "image_url": {"url": url, "detail": "low"}}
    responses_image = {"type": "input_image", "image_url": url}
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    messages_image = {"type": "image", "source": source if "," in url else {"type": "url", "url": url}}
    text = {"type": "text", "text": "Who?"}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [messages_image]}
    return {
        "/v1/chat/completions": {
            "messages": [
                {"role": "user", "content": [chat_image, text]},
                {"role": "tool", "tool_call_id": "a", "content": [chat_image]},
            ]
        },
        "/v1/responses": {
            "input": [
                {"role": "user", "content": [responses_image, text]},
                {"type": "function_call_output", "call_id": "a", "output": [responses_image]},
            ]
        },
        "/v1/messages": {"messages": [{"role": "user", "content": [messages_image, text, result]}]},
    }


def test_the_three_apis_take_data_urls_and_nothing_that_would_have_to_be_fetched(tmp_path):
    picture = random_picture(1, 700, 700)  # This is more than a body of text may have.
    picture.save(tmp_path / "a.png")
    with closing(ScriptedChannel()) as channel:
        channel.endpoint.close()
        channel.endpoint = Endpoint({KEY: channel}.get, replace(POLICY, takes_images=True))
        port = channel.endpoint.port
        for path, body in bodies_with(data_url(picture)).items():
            assert post(port, path, body)[0] == 200
        for request in channel.requests:
            assert [image_tags.readable(m["content"]) for m in request.messages] == ["<image>Who?", "<image>"]
            assert request.messages == channel.requests[0].messages
            assert list(request.image_files.values()) == [png(picture)]

        refusals = {
            "https://images.invalid/a.png": "none is fetched",
            str(tmp_path / "a.png"): "must be a data URL",
            "data:image/png;base64,AA==": "damaged",
        }
        for url, message in refusals.items():
            for path, body in bodies_with(url).items():
                status, text = post(port, path, body)
                assert status == 400 and message in text and "content[0]" in text, (path, text)
        video = {"role": "user", "content": [{"type": "video_url", "video_url": {"url": "data:,"}}]}
        assert "Videos are not supported" in post(port, "/v1/chat/completions", {"messages": [video]})[1]
