"""GPT-4's answers of March and June 2023, from LLMDrift, as a gateway, an app and a grading function.

python drift.py gateway PORT     answers as gpt-4-0314 and gpt-4-0613 did
python drift.py app BASE_URL     asks every question of gpt-4-0314

TAPEDUCK_CORPUS names the folder that holds replies.jsonl.gz. docs/migration.md walks through it.
"""

import gzip
import json
import os
import re
import sys
from pathlib import Path

import openai
from aiohttp import web

MODELS = ["gpt-4-0314", "gpt-4-0613"]

if "TAPEDUCK_CORPUS" not in os.environ:
    sys.exit("Set TAPEDUCK_CORPUS to the folder that holds replies.jsonl.gz.")

with gzip.open(Path(os.environ["TAPEDUCK_CORPUS"]) / "replies.jsonl.gz") as file:
    PAIRS = {
        pair["prompt"]: pair
        for pair in map(json.loads, file)
        if pair["set"] == "reasoning" and pair["models"] == MODELS
    }


def correct(call, reply):
    answers = re.findall(r"\[(yes|no)\]", reply.text.lower())
    return answers[-1:] == [PAIRS[call.messages[-1].text]["reference"].lower()]


async def complete(request):
    body = await request.json()
    pair = PAIRS[body["messages"][-1]["content"]]
    message = {"role": "assistant", "content": pair[("old", "new")[MODELS.index(body["model"])]]}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    return web.json_response({"object": "chat.completion", "model": body["model"], "choices": [choice]})


def gateway(port):
    server = web.Application()
    server.router.add_post("/v1/chat/completions", complete)
    web.run_app(server, host="127.0.0.1", port=int(port))


def app(base_url):
    client = openai.OpenAI(base_url=base_url, api_key="unused")
    for question in PAIRS:
        client.chat.completions.create(model=MODELS[0], messages=[{"role": "user", "content": question}])


if __name__ == "__main__":
    {"gateway": gateway, "app": app}[sys.argv[1]](sys.argv[2])
