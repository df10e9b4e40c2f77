"""Writing a grammar in llguidance's form of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

Part = dict[str, Any]
"""One entry of llguidance's list of grammars."""

ANY_TEXT = "/(?s:.*)/"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Lark:
    """Gives the pieces of a rule, and collects what they refer to."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls
        self._control = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})")
        self.rules: list[str] = []
        self.parts: list[Part] = []

    def part(self, part: Part) -> str:
        self.parts.append(part | {"name": f"part{len(self.parts)}"})
        return f"@{self.parts[-1]['name']}"

    def rule(self, body: str, attribute: str = "") -> str:
        self.rules.append(f"rule{len(self.rules)}{attribute}: {body}")
        return f"rule{len(self.rules) - 1}"

    def text(self, text: str) -> str:
        """No pattern matches a control token, so one is named by its id."""
        pieces = filter(None, self._control.split(text))
        return " ".join(f"<[{self._controls[one]}]>" if one in self._controls else quoted(one) for one in pieces)

    def through(self, mark: str) -> str:
        """Any text, up to the first such mark and with it."""
        if self._control.search(mark):
            return f"{ANY_TEXT} {self.text(mark)}"
        return self.rule(f"{ANY_TEXT} {quoted(mark)}", "[lazy]")
