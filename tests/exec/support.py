"""Small programs to wrap, and a scripted model for the example agent."""

import re
import sys
from pathlib import Path

from tests.support.traffic import assistant

AGENT = [sys.executable, str(Path(__file__).parents[2] / "examples" / "agent" / "agent.py")]

_PRELUDE = """
import json, os, signal, subprocess, sys, time, urllib.error, urllib.request

def post(url, headers={}, **body):
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    try:
        return json.load(urllib.request.urlopen(request, timeout=30))
    except urllib.error.HTTPError as error:
        return json.load(error)

def ask(text, headers={}, **fields):
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    answer = post(url, headers, model="gpt-4o", messages=[{"role": "user", "content": text}], **fields)
    return answer["choices"][0]["message"]["content"] if "choices" in answer else "(failed)"
"""


def program(code):
    """With no SDK, which is slow to import."""
    return ["--", sys.executable, "-S", "-c", _PRELUDE + code]


def tag_in(stderr):
    return re.search(r"tapeduck calls --tag (exec=\w+)", stderr)[1]


def shop_model(body):
    """Looks the order up and refunds it. The small model, or a prompt against refunds, sends a new one."""
    messages = body["messages"]
    last = messages[-1]["content"]
    if messages[-1]["role"] == "user":
        return assistant(None, ("call_1", "find_order", {"order": "A-1234"}))
    if "in_stock" in last:
        replaces = body["model"] == "gpt-5-mini" or "Never refund" in messages[0]["content"]
        return assistant(None, ("call_2", "send_replacement" if replaces else "refund", {"order": "A-1234"}))
    return "I have refunded $120." if "refunded" in last else "A new helmet is on its way."
