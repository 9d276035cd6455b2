"""A LangGraph agent. The score is the length of the last text."""

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langsmith.utils import tracing_is_enabled


def dawdle(word: str) -> str:
    """Takes its time."""
    return word[::-1]


model = ChatOpenAI().bind_tools([dawdle])
builder = StateGraph(MessagesState)
builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
builder.add_node("tools", ToolNode([dawdle]))
builder.add_edge(START, "model")
builder.add_conditional_edges("model", tools_condition)
builder.add_edge("tools", "model")
graph = builder.compile()


def agent(prompt, stream):
    assert not tracing_is_enabled()
    modes = (
        ["values", "messages"] if stream else ["values"]
    )  # With "messages", the model's replies are streamed.
    events = list(graph.stream({"messages": [("user", prompt)]}, stream_mode=modes))
    assert any(mode == "messages" for mode, _ in events) == stream
    return len(events[-1][1]["messages"][-1].content)
