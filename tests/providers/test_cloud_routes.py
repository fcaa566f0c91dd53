"""Where a cloud's model is found, from the variables that its users have."""

import subprocess
import sys

import pytest

from orchestrator import UsageError
from orchestrator.gateway.calls import find_call
from orchestrator.gateway.environment import base_url, environment_for
from orchestrator.gateway.refusal import Refusal
from orchestrator.providers.pool import Providers
from orchestrator.providers.routes import resolve_route
from orchestrator.settings import ModelSettings

AWS = {"AWS_REGION": " EU-west-1\r\n", "AWS_DEFAULT_REGION": "us-east-1"}
RUNTIME, MANTLE = "https://bedrock-runtime.eu-west-1.amazonaws.com", "https://bedrock-mantle.eu-west-1.api.aws"
GOOGLE = {"GOOGLE_CLOUD_PROJECT": "shop"}
BOTH_PLACES = GOOGLE | {
    "GOOGLE_CLOUD_LOCATION": "eu",
    "CLOUD_ML_REGION": "us-east5",
    "ANTHROPIC_VERTEX_PROJECT_ID": "c",
}
IN_THE_EU = "https://aiplatform.eu.rep.googleapis.com/v1beta1/projects/shop/locations/eu"
IN_OHIO = "https://us-east5-aiplatform.googleapis.com/v1/projects/c/locations/us-east5"
OPENAI, FOUNDRY = {"AZURE_OPENAI_ENDPOINT": "https://Shop.openai.azure.com/"}, {"ANTHROPIC_FOUNDRY_RESOURCE": "shop"}
AZURE_GPT, AZURE_CLAUDE = "https://shop.openai.azure.com/openai/v1", "https://shop.services.ai.azure.com/anthropic"


@pytest.mark.parametrize(
    ("model", "given", "environ", "protocol", "endpoint"),
    [
        ("Bedrock:eu.anthropic.claude-sonnet-5-6", None, AWS, "anthropic", RUNTIME),
        ("bedrock:anthropic.claude-3-haiku-20240307-v1:0", None, AWS, "anthropic", RUNTIME),
        ("bedrock:anthropic.claude-sonnet-5-6", None, AWS, "anthropic", MANTLE),
        ("bedrock:arn:aws:bedrock:eu-west-1:1:application-inference-profile/a", None, {}, "anthropic", RUNTIME),
        ("bedrock:openai.gpt-5.5", f"{MANTLE}/openai/v1/", {}, "openai-responses", MANTLE),
        ("bedrock:openai.gpt-oss-120b-1:0", None, AWS, "openai-chat", RUNTIME),
        ("bedrock:deepseek.v3.2", None, AWS, "openai-chat", MANTLE),
        ("vertex:gemini-3.8-flash", None, BOTH_PLACES, "gemini", IN_THE_EU),
        ("vertex:claude-opus-5", None, BOTH_PLACES, "anthropic", IN_OHIO),
        (
            "vertex:claude-opus-5",
            "https://us-east5-aiplatform.googleapis.com/v1",
            {"GCLOUD_PROJECT": "c"},
            "anthropic",
            IN_OHIO,
        ),
        ("vertex:gemini-3.8-flash", None, {}, "gemini", "https://aiplatform.googleapis.com/v1beta1"),
        ("azure:support", None, OPENAI | FOUNDRY, "openai-responses", AZURE_GPT),
        ("azure:support", "https://shop.openai.azure.com/openai/deployments/x", {}, "openai-responses", AZURE_GPT),
        ("azure:support", None, FOUNDRY, "anthropic", AZURE_CLAUDE),
        ("azure:support", f"{AZURE_CLAUDE}/v1/messages", OPENAI, "anthropic", AZURE_CLAUDE),
        ("azure:My-Sonnet", None, OPENAI | FOUNDRY, "anthropic", AZURE_CLAUDE),
    ],
)
def test_a_route_follows_the_clouds_variables_and_its_endpoint_names_it_again(
    model, given, environ, protocol, endpoint
):
    route = resolve_route(model, given, environ=environ)
    assert (route.protocol, route.endpoint) == (protocol, endpoint)
    assert resolve_route(model, endpoint, environ={}) == route


def test_the_region_of_a_profile_and_the_project_of_a_service_account_are_found(tmp_path):
    (config := tmp_path / "config").write_text("[default]\nregion = us-east-1\n[profile work]\nregion = eu-west-1\n")
    environ = {"AWS_CONFIG_FILE": str(config), "AWS_PROFILE": "work"}
    assert resolve_route("bedrock:anthropic.claude-opus-5", environ=environ).endpoint == MANTLE
    (account := tmp_path / "account.json").write_text('{"project_id": "shop"}')
    environ = {"GOOGLE_APPLICATION_CREDENTIALS": str(account), "GOOGLE_CLOUD_LOCATION": "eu"}
    assert resolve_route("vertex:gemini-3.8-flash", environ=environ).endpoint == IN_THE_EU


@pytest.mark.parametrize(
    ("model", "environ", "words"),
    [
        ("bedrock:anthropic.claude-opus-5", {}, "Set AWS_REGION"),
        ("bedrock:anthropic.claude-opus-5", {"AWS_REGION": "example.test/"}, "AWS_REGION names no AWS region"),
        ("vertex:claude-opus-5", {}, "Set GOOGLE_CLOUD_PROJECT"),
        ("vertex:gemini-3.8-flash", {}, "Set GOOGLE_CLOUD_PROJECT"),
        ("vertex:gemini-3.8-flash", {"GOOGLE_CLOUD_PROJECT": "My Project"}, "names no project"),
        ("vertex:gemini-3.8-flash", GOOGLE | {"CLOUD_ML_REGION": "example.test/"}, "names no location"),
        ("azure:gpt-5", FOUNDRY, "Set AZURE_OPENAI_ENDPOINT"),
        ("azure:gpt-5", {"AZURE_OPENAI_ENDPOINT": "shop"}, "AZURE_OPENAI_ENDPOINT is not a valid"),
        ("azure:claude-opus-5", OPENAI, "Set ANTHROPIC_FOUNDRY_RESOURCE"),
    ],
)
def test_a_missing_or_wrong_variable_is_named(model, environ, words):
    with pytest.raises(UsageError, match=words):
        Providers(environ).connect(model, None, ModelSettings())


@pytest.mark.slow
def test_a_key_imports_no_clouds_library():
    program = """
import sys
from orchestrator import ModelSettings
from orchestrator.providers.pool import Providers
keys = dict.fromkeys(["AWS_BEARER_TOKEN_BEDROCK", "GOOGLE_API_KEY", "AZURE_OPENAI_API_KEY"], "key")
for model in ("bedrock:us.anthropic.claude-opus-5", "vertex:gemini-3.8-flash", "azure:gpt-5"):
    Providers(keys).connect(model, "http://127.0.0.1:1", ModelSettings())
assert not {"botocore", "google.auth", "azure.identity"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_gateway_serves_no_cloud_and_its_child_gets_no_clouds_key():
    with pytest.raises(Refusal, match="doesn't serve azure"):
        find_call("POST", "/azure/openai/v1/responses", "")
    with pytest.raises(UsageError, match="doesn't serve bedrock"):
        base_url("http://127.0.0.1:1", "bedrock")
    names = ("AWS_BEARER_TOKEN_BEDROCK", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN", "ANTHROPIC_FOUNDRY_API_KEY")
    environ = {name: f"CANARY-0123456789-{name}" for name in (*names, "GOOGLE_API_KEY")}
    assert "CANARY" not in repr(environment_for("http://127.0.0.1:1", "of-the-gateway", environ))
