import openai

client = openai.OpenAI()
hello = [{"role": "user", "content": "Hello."}]

print(client.chat.completions.create(model="cheap", messages=hello).choices[0].message.content)
# A chunk of usage has no choices, so this would fail on one that it didn't ask for.
chunks = client.chat.completions.create(model="cheap", messages=hello, stream=True)
print("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
*_, last = client.chat.completions.create(
    model="cheap", messages=hello, stream=True, stream_options={"include_usage": True}
)
print(last.usage.completion_tokens)
print(client.responses.create(model="cheap", input="Hello.").output_text)
with client.responses.stream(model="cheap", input="Hello.") as stream:
    print(stream.get_final_response().output_text)
print(len(client.embeddings.create(model="cheap", input=["One.", "Two."]).data))
print(client.responses.input_tokens.count(model="cheap", input="Hello.").input_tokens > 0)
print(*(model.id for model in client.models.list()))
try:
    client.responses.create(model="dear", input="Hello.")
except openai.APIStatusError as error:
    print(error.status_code, error.body["message"])
