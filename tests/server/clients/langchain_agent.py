"""A round of tool use with LangChain's agent: in both APIs, whole and streamed."""

import json

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

asked, answers = [], []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    asked.append(city)
    return "It is 21 degrees and sunny."


for responses in (True, False):
    for streaming in (False, True):
        model = ChatOpenAI(model="m", use_responses_api=responses, streaming=streaming)
        question = {"role": "user", "content": "What is the weather in Oslo?"}
        state = create_agent(model, [get_weather]).invoke({"messages": [question]})
        answers.append(state["messages"][-1].text)
print(json.dumps({"asked": asked, "answers": answers}))
