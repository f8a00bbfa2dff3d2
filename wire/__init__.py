"""What crosses the wire, with no I/O.

Each protocol reads its own JSON into one model (`message.py`, `request.py`, `reply.py`), and writes that
model back out. All else in tapeduck sees only the model, and finds a call's protocol in `registry.py`.
"""
