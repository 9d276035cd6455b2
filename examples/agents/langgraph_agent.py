"""A LangGraph agent that alternates between the model and its tools."""

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


@tool
def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers."""
    return a * b


model = ChatOpenAI(model="policy").bind_tools([multiply])


def call_model(state: MessagesState) -> dict:
    return {"messages": [model.invoke(state["messages"])]}


builder = StateGraph(MessagesState)
builder.add_node("model", call_model)
builder.add_node("tools", ToolNode([multiply]))
builder.add_edge(START, "model")
builder.add_conditional_edges("model", tools_condition)
builder.add_edge("tools", "model")
graph = builder.compile()


def solve(prompt: str, answer: str) -> float:
    """Scores a right answer with 1, less a little for its length."""
    state = graph.invoke({"messages": [("user", prompt)]})
    text = state["messages"][-1].content
    is_right = str(answer) in text.replace(",", "")
    return is_right - len(text) / 500
