"""OpenAI's embeddings. The vectors stay in `Reply.value`."""

from tapeduck.wire import openai_forms
from tapeduck.wire.jsontext import Json
from tapeduck.wire.protocol import Endpoint, WireProtocol
from tapeduck.wire.reply import Reply


class Embeddings(WireProtocol):
    name: Endpoint = "embeddings"
    title = "embeddings"
    path = "/embeddings"
    is_decoded = can_replay = True
    generates = False
    prompt_field = "input"
    essential_fields = frozenset({"input", "dimensions"})
    id_fields = frozenset({"embedding", "b64_json"})

    def read_reply(self, response: Json) -> Reply:
        return Reply(usage=openai_forms.read_usage(response))
