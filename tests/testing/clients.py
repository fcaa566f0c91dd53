"""The official SDKs behind one interface, so that each test of the simulated provider runs on every protocol."""

import base64
import json
from dataclasses import dataclass

import anthropic
import openai
from google import genai
from google.genai import errors, types

from actors.usage import Usage

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
DESCRIPTION = "Tell the weather."
SYSTEM = "Be brief"
IMAGE = base64.b64encode(b"\x89PNG" + bytes(50_000)).decode()
API_ERRORS = (anthropic.APIStatusError, openai.APIStatusError, errors.APIError)


@dataclass
class Answer:
    text: str
    calls: list  # id, name, arguments
    capped: bool
    usage: Usage | None
    model: str
    tier: str | None
    request_id: str
    history: list  # the reply, as the SDK's user would send it back


class Anthropic:
    provider, protocol = "anthropic", "anthropic"
    overflow = "prompt is too long"

    def __init__(self, url):
        self.sdk = anthropic.Anthropic(base_url=url, api_key="key", max_retries=0)

    def user(self, text):
        return {"role": "user", "content": text}

    def empty(self):
        return self.user("")

    def image(self):
        return self.user([{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": IMAGE}}])

    def results(self, calls):
        return [
            self.user([{"type": "tool_result", "tool_use_id": id, "content": f"ran {name}"} for id, name, _ in calls])
        ]

    def ask(self, messages, cap=1000, model="m", on_text=len):
        tools = [{"name": "weather", "description": DESCRIPTION, "input_schema": SCHEMA}]
        with self.sdk.messages.stream(model=model, max_tokens=cap, system=SYSTEM, tools=tools, messages=messages) as s:
            for text in s.text_stream:
                on_text(text)
            reply = s.get_final_message()
        counts = reply.usage
        usage = Usage(
            counts.input_tokens,
            counts.cache_read_input_tokens,
            counts.cache_creation_input_tokens,
            counts.cache_creation.ephemeral_1h_input_tokens,
            counts.output_tokens,
            counts.output_tokens_details.thinking_tokens if counts.output_tokens_details else 0,
        )
        return Answer(
            "".join(block.text for block in reply.content if block.type == "text"),
            [(block.id, block.name, block.input) for block in reply.content if block.type == "tool_use"],
            reply.stop_reason == "max_tokens",
            usage,
            reply.model,
            counts.service_tier,
            s.request_id,
            [{"role": "assistant", "content": reply.content}],
        )


class Responses:
    provider, protocol = "openai", "openai-responses"
    overflow = "context_length_exceeded"

    def __init__(self, url):
        self.sdk = openai.OpenAI(base_url=url, api_key="key", max_retries=0)

    def user(self, text):
        return {"role": "user", "content": text}

    def empty(self):
        return self.user([])

    def image(self):
        return self.user([{"type": "input_image", "image_url": f"data:image/png;base64,{IMAGE}"}])

    def results(self, calls):
        return [{"type": "function_call_output", "call_id": id, "output": f"ran {name}"} for id, name, _ in calls]

    def ask(self, messages, cap=1000, model="m", on_text=len):
        tools = [{"type": "function", "name": "weather", "description": DESCRIPTION, "parameters": SCHEMA}]
        with self.sdk.responses.create(
            model=model, max_output_tokens=cap, instructions=SYSTEM, tools=tools, input=messages, stream=True
        ) as stream:
            for event in stream:
                type(event).model_validate(event.to_dict())
                if event.type == "response.output_text.delta":
                    on_text(event.delta)
        reply = event.response
        counts = reply.usage
        return Answer(
            reply.output_text,
            [(i.call_id, i.name, json.loads(i.arguments)) for i in reply.output if i.type == "function_call"],
            reply.status == "incomplete" and reply.incomplete_details.reason == "max_output_tokens",
            counts
            and _inclusive(
                counts.input_tokens, counts.input_tokens_details, counts.output_tokens, counts.output_tokens_details
            ),
            reply.model,
            reply.service_tier,
            stream.response.headers["x-request-id"],
            reply.output,
        )


class Chat(Responses):
    provider, protocol = "openai-chat", "openai-chat"

    def image(self):
        return self.user([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{IMAGE}"}}])

    def results(self, calls):
        return [{"role": "tool", "tool_call_id": id, "content": f"ran {name}"} for id, name, _ in calls]

    def ask(self, messages, cap=1000, model="m", on_text=len):
        with self.sdk.chat.completions.stream(
            model=model,
            max_completion_tokens=cap,
            tools=[
                {"type": "function", "function": {"name": "weather", "description": DESCRIPTION, "parameters": SCHEMA}}
            ],
            messages=[{"role": "system", "content": SYSTEM}, *messages],
            stream_options={"include_usage": True},
        ) as stream:
            for event in stream:
                if event.type == "content.delta" and event.delta:
                    on_text(event.delta)
            reply = stream.current_completion_snapshot
        message, counts = reply.choices[0].message, reply.usage
        return Answer(
            message.content or "",
            [(call.id, call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()],
            reply.choices[0].finish_reason == "length",
            counts
            and _inclusive(
                counts.prompt_tokens,
                counts.prompt_tokens_details,
                counts.completion_tokens,
                counts.completion_tokens_details,
            ),
            reply.model,
            reply.service_tier,
            stream._response.headers["x-request-id"],  # noqa: SLF001 - the SDK gives no other way
            [message],
        )


def _inclusive(input_tokens, input_details, output_tokens, output_details):
    read, write = input_details.cached_tokens, input_details.cache_write_tokens
    return Usage(input_tokens - read - write, read, write, 0, output_tokens, output_details.reasoning_tokens)


class Gemini:
    provider, protocol = "gemini", "gemini"
    overflow = "exceeds the maximum number of tokens"

    def __init__(self, url):
        self.sdk = genai.Client(api_key="key", vertexai=False, http_options=types.HttpOptions(base_url=url))

    def user(self, text):
        return types.UserContent(text)

    def empty(self):
        return types.Content(role="user", parts=[])

    def image(self):
        return self.user(types.Part.from_bytes(data=base64.b64decode(IMAGE), mime_type="image/png"))

    def results(self, calls):
        respond = types.Part.from_function_response
        return [self.user([respond(name=name, response={"output": f"ran {name}"}) for _, name, _ in calls])]

    def ask(self, messages, cap=1000, model="m", on_text=len):
        function = types.FunctionDeclaration(name="weather", description=DESCRIPTION, parameters_json_schema=SCHEMA)
        config = types.GenerateContentConfig(
            max_output_tokens=cap, system_instruction=SYSTEM, tools=[types.Tool(function_declarations=[function])]
        )
        parts, text = [], ""
        for chunk in self.sdk.models.generate_content_stream(model=model, contents=messages, config=config):
            for part in chunk.parts:
                parts.append(part)
                if part.text and not part.thought:
                    text += part.text
                    on_text(part.text)
        counts, usage = chunk.usage_metadata, None
        if counts:
            read, thoughts = counts.cached_content_token_count or 0, counts.thoughts_token_count or 0
            output = counts.candidates_token_count + thoughts
            usage = Usage(counts.prompt_token_count - read, read, 0, 0, output, thoughts)
        return Answer(
            text,
            [(None, part.function_call.name, part.function_call.args) for part in parts if part.function_call],
            chunk.candidates[0].finish_reason == "MAX_TOKENS",
            usage,
            chunk.model_version,
            getattr(counts, "service_tier", None),
            chunk.response_id,
            [types.ModelContent(parts)],
        )
