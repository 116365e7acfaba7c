"""A round of tool use with the OpenAI Agents SDK: in both APIs, whole and streamed."""

import asyncio
import json

import agents

asked = []


@agents.function_tool
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    asked.append(city)
    return "It is 21 degrees and sunny."


async def main():
    agents.set_tracing_disabled(True)
    answers, question = [], "What is the weather in Oslo?"
    for api in ("responses", "chat_completions"):
        agents.set_default_openai_api(api)
        agent = agents.Agent(name="forecaster", model="m", tools=[get_weather])
        answers.append((await agents.Runner.run(agent, question)).final_output)
        streamed = agents.Runner.run_streamed(agent, question)
        async for _ in streamed.stream_events():
            pass
        answers.append(streamed.final_output)
    print(json.dumps({"asked": asked, "answers": answers}))


asyncio.run(main())
