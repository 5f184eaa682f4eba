"""An agent written with the OpenAI Agents SDK. It knows nothing of Etude: it only takes its client from `endpoint`.

pip install openai-agents
etude train calculator rollout.tools=null rollout.agent=examples/agents/calculator_agent.py:run
"""

import json
import ssl

from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool
from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from safe_arithmetic import calculator

TOOLS = [function_tool(calculator)]
TLS = ssl.create_default_context()  # each episode's client would otherwise load all the certificates again


def as_input(message):
    """Converts a message of the task, such as those of a worked example, to the SDK's form."""
    if message["role"] == "tool":
        return {"type": "function_call_output", "call_id": "example", "output": message["content"]}
    if "tool_calls" in message:
        call = message["tool_calls"][0]["function"]
        arguments = json.dumps(call["arguments"])
        return {"type": "function_call", "call_id": "example", "name": call["name"], "arguments": arguments}
    return message


async def run(task, endpoint):
    http = DefaultAsyncHttpxClient(verify=TLS)
    async with AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, http_client=http) as client:
        agent = Agent("calculator", tools=TOOLS, model=OpenAIChatCompletionsModel(endpoint.model, client))
        # The SDK would otherwise send each episode's trace to OpenAI.
        settings = RunConfig(tracing_disabled=True)
        asked = task.prompt if isinstance(task.prompt, str) else [as_input(message) for message in task.prompt]
        result = await Runner.run(agent, asked, run_config=settings)
    return result.final_output
