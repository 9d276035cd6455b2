"""An agent of the OpenAI Agents SDK, with the SDK's default settings."""

from agents import Agent, Runner, function_tool


@function_tool
def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers."""
    return a * b


calculator = Agent(name="Calculator", tools=[multiply])


async def solve(prompt: str, answer: str) -> float:
    """Scores a right answer with 1, less a little for its length."""
    result = await Runner.run(calculator, prompt)
    text = result.final_output
    is_right = str(answer) in text.replace(",", "")
    return is_right - len(text) / 500
