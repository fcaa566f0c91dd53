import anthropic

client = anthropic.Anthropic()
hello = [{"role": "user", "content": "Hello."}]

print(client.messages.create(model="cheap", max_tokens=999, messages=hello).content[0].text)
with client.messages.stream(model="cheap", max_tokens=999, messages=hello) as stream:
    print("".join(stream.text_stream))
    print(stream.get_final_message().usage.output_tokens)
print(client.beta.messages.create(model="cheap", max_tokens=999, messages=hello).content[0].text)
print(client.messages.count_tokens(model="cheap", messages=hello).input_tokens > 0)
print(*(model.id for model in client.models.list()))
try:
    client.messages.create(model="dear", max_tokens=999, messages=hello)
except anthropic.APIStatusError as error:
    print(error.status_code, error.body["error"]["message"])
