from google import genai

client = genai.Client()

print(client.models.generate_content(model="cheap", contents="Hello.").text)
print("".join(chunk.text or "" for chunk in client.models.generate_content_stream(model="cheap", contents="Hello.")))
print(len(client.models.embed_content(model="cheap", contents=["One.", "Two."]).embeddings))
print(client.models.count_tokens(model="cheap", contents="Hello.").total_tokens > 0)
print(*(model.name for model in client.models.list()))
try:
    client.models.generate_content(model="dear", contents="Hello.")
except genai.errors.APIError as error:
    print(error.code, error.message)
