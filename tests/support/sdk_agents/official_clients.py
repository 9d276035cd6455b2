"""Tool loops on the official clients, which are made at import. The score is the length of the last text."""

import json

import anthropic
import openai

PARAMETERS = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
TOOL = {"name": "dawdle", "description": "Takes its time."}

openai_client = openai.AsyncOpenAI()
anthropic_client = anthropic.Anthropic()
MODEL = openai.OpenAI().models.list().data[0].id


async def agent(prompt, api, stream):
    if api == "messages":
        return len(through_messages(prompt, stream))
    loop = through_chat if api == "chat" else through_responses
    return len(await loop(prompt, stream))


async def through_chat(prompt, stream):
    messages = [{"role": "user", "content": prompt}]
    tools = [{"type": "function", "function": TOOL | {"parameters": PARAMETERS}}]
    while True:
        if stream:
            async with openai_client.chat.completions.stream(
                model=MODEL, messages=messages, tools=tools
            ) as events:
                completion = await events.get_final_completion()
        else:
            completion = await openai_client.chat.completions.create(
                model=MODEL, messages=messages, tools=tools
            )
        message = completion.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = json.loads(call.function.arguments)["word"][::-1]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def through_responses(prompt, stream):
    items = [{"role": "user", "content": prompt}]
    tools = [{"type": "function", "parameters": PARAMETERS, **TOOL}]
    while True:
        response = await openai_client.responses.create(model=MODEL, input=items, tools=tools, stream=stream)
        if stream:
            response = [event async for event in response][-1].response
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return response.output_text
        items += response.output
        for call in calls:
            result = json.loads(call.arguments)["word"][::-1]
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})


def through_messages(prompt, stream):
    messages = [{"role": "user", "content": prompt}]
    options = dict(
        model=MODEL, max_tokens=1024, messages=messages, tools=[TOOL | {"input_schema": PARAMETERS}]
    )
    while True:
        if stream:
            with anthropic_client.messages.stream(**options) as events:
                message = events.get_final_message()
        else:
            message = anthropic_client.messages.create(**options)
        calls = [block for block in message.content if block.type == "tool_use"]
        if not calls:
            return message.content[-1].text
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": call.input["word"][::-1]}
            for call in calls
        ]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
