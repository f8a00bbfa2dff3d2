"""Finding sensitive values in text, and the placeholders that stand in for them.

A placeholder is a keyed hash of its value. So one value reads the same in every turn and histories
still line up, yet nobody without the salt can try every card number against it.
"""

import hmac
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tapeduck.store.settings import Privacy

_PLACEHOLDER = re.compile(r"(\[\w+:[a-p]{10}\])")
_LETTERS = str.maketrans("0123456789abcdef", "abcdefghijklmnop")
_NAME = r"A-Za-z0-9\u00c0-\u024f"


@dataclass(frozen=True)
class Rule:
    name: str
    pattern: re.Pattern[str]
    identify: Callable[[str], str | None] = str
    """One spelling for all the ways to write a matched value, or None if it is not one after all."""
    hint: str = ""
    """Text without this cannot match, which is much quicker to find out."""


def _card_digits(text: str) -> str | None:
    digits = re.sub(r"\D", "", text)
    luhn = sum(sum(divmod(int(digit) * (1 + place % 2), 10)) for place, digit in enumerate(reversed(digits)))
    return digits if luhn % 10 == 0 else None


_KEY = r"""(?<![A-Za-z0-9])(?:
    (?:sk|xai|pplx|gsk|hf|ek|glpat|github_pat|gh[pousr]|xox[abprs]|[rs]k_(?:live|test))[-_][\w-]{16,}
    | (?:AKIA|ASIA)[A-Z0-9]{16} | AIza[\w-]{35}
    | eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}
    | -----BEGIN[ A-Z]*PRIVATE\ KEY-----[^-]+(?:-----END[ A-Z]*PRIVATE\ KEY-----)?
)"""
_EMAIL = rf"(?<![{_NAME}._%+-])[{_NAME}._%+-]++@(?:[{_NAME}-]++\.)+[A-Za-z]{{2,}}"
_CARD = r"""(?<!\d)(?<!\d\.)(?=[2-6])(?:
    \d{13,19} | \d{4}(?:[ .\u00a0-]\d{4}){3} | \d{4}[ .\u00a0-]\d{6}[ .\u00a0-]\d{4,5}
)(?!\d)"""

BUILT_IN = {
    "keys": Rule("key", re.compile(_KEY, re.VERBOSE | re.ASCII)),
    "emails": Rule("email", re.compile(_EMAIL), str.lower, "@"),
    "cards": Rule("card", re.compile(_CARD, re.VERBOSE | re.ASCII), _card_digits),
}


def rules_of(settings: Privacy) -> list[Rule]:
    own = [Rule(name, re.compile(pattern)) for name, pattern in settings.patterns.items()]
    return [*(rule for name, rule in BUILT_IN.items() if name in settings.redact), *own]


def redact_text(text: str, rules: Sequence[Rule], salt: bytes) -> str:
    """Placeholders are left alone, so redacting twice changes nothing."""
    for rule in rules:
        if rule.hint in text and rule.pattern.search(text):
            parts = _PLACEHOLDER.split(text)
            parts[::2] = [_apply(rule, part, salt) for part in parts[::2]]
            text = "".join(parts)
    return text


def _apply(rule: Rule, text: str, salt: bytes) -> str:
    def placeholder(match: re.Match[str]) -> str:
        value = rule.identify(match[0])
        if not value:
            return match[0]
        digest = hmac.digest(salt, value.encode(errors="surrogatepass"), "sha256")
        return f"[{rule.name}:{digest.hex()[:10].translate(_LETTERS)}]"

    return rule.pattern.sub(placeholder, text)
