from langchain_anthropic import ChatAnthropic
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI


@tool
def weather(city: str) -> str:
    """Give a city's weather."""
    return f"Rain in {city}."


for model in (
    ChatOpenAI(model="cheap"),
    ChatOpenAI(model="cheap", use_responses_api=True),
    ChatAnthropic(model="cheap"),
):
    agent, messages = model.bind_tools([weather]), ["Weather?"]
    messages.append(reply := agent.invoke(messages))
    messages.append(weather.invoke(reply.tool_calls[0]))
    print("".join(chunk.text for chunk in agent.stream(messages)))
try:
    ChatOpenAI(model="dear").invoke("Hello.")
except Exception as error:
    print(error.status_code, error)
