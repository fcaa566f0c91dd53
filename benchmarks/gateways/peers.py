"""The other gateways, each started by its own command from its own environment.

A strict one has every setting that we found for keeping to a budget. The others have a budget and prices alone.
"""

import json
import shutil
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import yaml

from benchmarks.gateways.processes import Running, environment, free_port, listens, started
from benchmarks.gateways.work import MODEL, OUTPUT_LIMIT_TOKENS, OUTPUT_USD, UNPRICED_MODEL, WINDOW_TOKENS
from benchmarks.launch import VARIABLES, scratch_folder
from benchmarks.work import INPUT_USD

# uvicorn's extra gives inferrail a faster event loop and HTTP parser than it installs by itself.
REQUIREMENTS = {
    "litellm": "litellm[proxy]==1.108.22\n",
    "inferrail": "inferrail==0.4.16\nuvicorn[standard]\n",
    "governer": "governer==1.0.2\n",
}
_KEY = VARIABLES["OPENAI_API_KEY"]
_LITELLM_HELD_TOKENS = 16_384  # For a request with no cap.
_LITELLM_DOWNLOADS = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)


@contextmanager
def peer(package, folder, provider_url, limit_usd, **options):
    with scratch_folder() as home:
        arguments, variables = _SETUPS[package](Path(home), provider_url, limit_usd, **options)
        programs, port = folder / package / "bin", free_port()
        command = [programs / "python", "-m", "benchmarks.loopback", programs / package, *arguments]
        command += ["--host", "127.0.0.1", "--port", port]
        with started(command, home, environment(home, **variables), partial(listens, port)) as pid:
            yield Running(f"http://127.0.0.1:{port}/v1", _KEY, pid)


def _litellm(home, provider_url, limit_usd, is_strict=False):
    def deployment(model, **parameters):
        parameters |= {"model": f"openai/{model}", "api_base": provider_url, "api_key": _KEY}
        return {
            "model_name": model,
            "litellm_params": parameters | ({"max_tokens": _LITELLM_HELD_TOKENS} if is_strict else {}),
            "model_info": {"max_input_tokens": WINDOW_TOKENS, "max_output_tokens": OUTPUT_LIMIT_TOKENS},
        }

    prices = {"input_cost_per_token": INPUT_USD / 1e6, "output_cost_per_token": OUTPUT_USD / 1e6}
    config = {
        "model_list": [deployment(MODEL, **prices), deployment(UNPRICED_MODEL)],
        "general_settings": {
            "master_key": f"{_KEY}master",
            "custom_auth": "litellm_hooks.authenticate",
            "custom_auth_run_common_checks": True,
            "fail_closed_budget_enforcement": is_strict,
        },
        "litellm_settings": {"telemetry": False, "block_requests_for_models_without_pricing": is_strict},
        "router_settings": {"num_retries": 0},
    }
    (home / "config.yaml").write_text(yaml.safe_dump(config))
    shutil.copy(Path(__file__).with_name("litellm_hooks.py"), home)
    variables = {f"LITELLM_LOCAL_{name}": "True" for name in _LITELLM_DOWNLOADS}
    variables |= {"LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR", "LIMIT_USD": str(limit_usd)}
    return ["--config", "config.yaml", "--telemetry", "False"], variables


def _inferrail(home, provider_url, limit_usd):
    provider = {"type": "openai_compatible", "api_key_env": "OPENAI_API_KEY", "base_url": provider_url}
    price = {"input_usd_per_million": INPUT_USD, "output_usd_per_million": OUTPUT_USD}
    config = {
        "providers": {"shop": {**provider, "request_stream_usage": True}},
        "default_provider": "shop",
        "pricing": {"shop": {MODEL: {**price, "source": "the benchmark", "verified_date": "2027-01-01"}}},
        "receipts": {"sink": "sqlite", "path": "receipts.db"},
        "budgets": {"enabled": True, "path": "budgets.db"},
        "telemetry": {"sink": "none"},
        "usage_ping": {"enabled": False},
    }
    (home / "inferrail.yaml").write_text(yaml.safe_dump(config))
    return ["serve", "--no-telemetry", "--daily-budget-usd", limit_usd], {}


def _governer(home, provider_url, limit_usd, is_strict=False):
    (home / "prices.json").write_text(json.dumps({"models": {MODEL: {"in": INPUT_USD, "out": OUTPUT_USD}}}))
    strict = ["--ledger", "spend.jsonl", "--default-in", INPUT_USD, "--default-out", OUTPUT_USD] if is_strict else []
    return ["proxy", "--limit", limit_usd, "--upstream", provider_url, *strict], {"GOVERNER_PRICES": "prices.json"}


_SETUPS = {"litellm": _litellm, "inferrail": _inferrail, "governer": _governer}
