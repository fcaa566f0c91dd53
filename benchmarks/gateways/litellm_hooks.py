"""What LiteLLM would take from its database: a key with a budget, and the callback that counts spend against it."""

import os

import litellm
from litellm.proxy._types import UserAPIKeyAuth, hash_token
from litellm.proxy.hooks.proxy_track_cost_callback import ProxyDBLogger

# As `proxy_server.cost_tracking` does when there is a database.
litellm.logging_callback_manager.add_litellm_callback(ProxyDBLogger())
litellm.logging_callback_manager.add_litellm_async_success_callback(ProxyDBLogger())


async def authenticate(request, api_key):
    token = hash_token(api_key)
    return UserAPIKeyAuth(api_key=token, token=token, spend=0, max_budget=float(os.environ["LIMIT_USD"]))
