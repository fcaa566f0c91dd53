"""Who is measured, under the names that tables and charts show."""

BACKENDS = ("asyncio", "trio")
OURS = tuple(f"orchestrator, {backend}" for backend in BACKENDS)
RAW = "raw socket"
SDK_LOOPS = ("SDK loop, aiohttp", "SDK loop, default client")
FRAMEWORKS = ("Agno", "openai-agents", "LangGraph", "pydantic-ai")
_PEERS = {
    **dict(zip(SDK_LOOPS, ("sdk_aiohttp", "sdk"), strict=True)),
    "Agno": "agno",
    "Agno, default client": "agno_default",
    "openai-agents": "openai_agents",
    "LangGraph": "langgraph",
    "pydantic-ai": "pydantic_ai",
}

CONTENDERS = {
    RAW: {"contender": "raw_socket"},
    **{name: {"contender": "ours", "backend": backend} for name, backend in zip(OURS, BACKENDS, strict=True)},
    **{name: {"contender": module, "peer": True} for name, module in _PEERS.items()},
}

# Each statement, and whether it runs among the peers.
IMPORTS = {
    "orchestrator": ("from orchestrator import *", False),
    "openai SDK": ("from openai import AsyncOpenAI", True),
    "Agno": ("from agno.agent import Agent; from agno.models.openai import OpenAIChat", True),
    "openai-agents": ("from agents import Agent, Runner", True),
    "LangGraph": ("from langchain.agents import create_agent; from langchain_openai import ChatOpenAI", True),
    "pydantic-ai": ("from pydantic_ai import Agent; from pydantic_ai.models.openai import OpenAIChatModel", True),
}

LIMITERS = {
    "orchestrator": "ours:ceiling",
    "pydantic-ai cost_limit, shared": "pydantic_ai:shared_cost_limit",
    "pydantic-ai cost_limit, divided": "pydantic_ai:divided_cost_limit",
    "pydantic-ai-harness SpendLimits": "pydantic_ai:spend_limits",
    "agentbudget": "sdk:agent_budget",
    "no limit": "sdk:no_limit",
}
