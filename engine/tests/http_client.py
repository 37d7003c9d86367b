import json
import urllib.error
import urllib.request

import openai
from scripted import EOS

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    """A running server, as its clients see it."""

    def __init__(self, url, loop=None, tokenizer=None):
        self.url, self.loop, self.tokenizer = url, loop, tokenizer
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)

    def say(self, text):
        """Have the model write `text`, a byte a token."""
        self.loop.script = self.tokenizer.encode(text, add_special_tokens=False).ids

    def answer(self, text, per_step=1000):
        """Have the model write `text` and stop."""
        self.say(text)
        self.loop.script.append(EOS)
        self.loop.per_step, self.loop.step_seconds = per_step, 0.0005

    @property
    def last_prompt(self):
        return self.tokenizer.decode(self.loop.added[-1].prompt, skip_special_tokens=False)

    def anthropic(self, api_key="unused"):
        import anthropic  # slow to import, and few tests need it

        return anthropic.Anthropic(base_url=self.url, api_key=api_key, max_retries=0)

    def fetch(self, path, body=None, headers=None, method=None):
        """The status, body and headers of any request."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers or {}, method=method)
        try:
            response = OPENER.open(request)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
        is_json = response.headers["content-type"] == "application/json"
        return response.status, json.loads(text) if is_json else text, response.headers

    def complete(self, prompt="hi", **fields):
        return self.client.completions.create(model="tiny", prompt=prompt, extra_body=fields)

    def chat(self, content="hi", **fields):
        messages = [{"role": "user", "content": content}]
        return self.client.chat.completions.create(model="tiny", messages=messages, extra_body=fields)

    def stream(self, prompt="hi", **fields):
        return list(
            self.client.completions.create(model="tiny", prompt=prompt, stream=True, extra_body=fields)
        )

    def stream_chat(self, content="hi", **fields):
        messages = [{"role": "user", "content": content}]
        create = self.client.chat.completions.create
        return list(create(model="tiny", messages=messages, stream=True, extra_body=fields))
