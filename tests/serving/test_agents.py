"""Unchanged clients call a tool through a real model, and go on with its result."""

import asyncio
import json

import openai
import pytest

from tests.support.serving import serving_apart
from tests.support.tools import tool

pytestmark = pytest.mark.hub
MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION, WEATHER = "What is the weather in Oslo?", '{"temperature": "7 C", "sky": "rain"}'
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def ask_with_openai(client):
    tools = [tool("get_weather", SCHEMA, description="Get the current weather in a city.")]
    messages = [{"role": "user", "content": QUESTION}]
    [asked] = client.chat.completions.create(model=MODEL, messages=messages, tools=tools).choices
    [call] = asked.message.tool_calls
    messages += [asked.message, {"role": "tool", "tool_call_id": call.id, "content": WEATHER}]
    [answered] = client.chat.completions.create(model=MODEL, messages=messages, tools=tools).choices
    return [json.loads(call.function.arguments)["city"]], answered.message.content


async def ask_with_agents_sdk(client):
    import agents

    cities = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return WEATHER

    async with openai.AsyncOpenAI(base_url=client.base_url, api_key="none") as asynchronous:
        model = agents.OpenAIChatCompletionsModel(MODEL, asynchronous)
        agent = agents.Agent(name="forecaster", tools=[get_weather], model=model)
        agents.set_tracing_disabled(True)  # or it would report to OpenAI
        run = agents.Runner.run_streamed(agent, QUESTION, max_turns=3)
        async for _ in run.stream_events():
            pass
    return cities, run.final_output


def test_a_call_and_the_turn_after_it():
    with serving_apart(["model=granite-3.1-1b-a400m-instruct", "backend=numpy", "sampling.max_tokens=40"]) as server:
        for cities, answer in (ask_with_openai(server.openai), asyncio.run(ask_with_agents_sdk(server.openai))):
            assert cities == ["Oslo"]
            assert "7" in answer
            assert "rain" in answer
