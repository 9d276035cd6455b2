"""An agent of the OpenAI Agents SDK with its defaults. The score is the length of the last text."""

from agents import Agent, Runner, function_tool, trace


@function_tool
def dawdle(word: str) -> str:
    """Takes its time."""
    return word[::-1]


dawdler = Agent(name="Dawdler", tools=[dawdle])


async def agent(prompt, stream):
    assert trace("Would this be uploaded?").export() is None
    if stream:
        result = Runner.run_streamed(dawdler, prompt)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(dawdler, prompt)
    return len(result.final_output)
