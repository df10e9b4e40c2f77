"""The tokens by which NLLB and M2M-100 are told a text's language."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxformers.errors import InputError, suggest
from jaxformers.text.backend import Spec
from jaxformers.text.template import Slot, Template


@dataclass(frozen=True)
class Languages:
    ids: Mapping[str, int]
    """By code, such as "fra_Latn" or "fr"."""
    end: int
    source: str
    target: str | None
    comes_last: bool
    """As NLLB's first tokenizer had it, by mistake."""

    @classmethod
    def of(cls, kind: str, config: Mapping[str, Any], added: list[Spec], role_ids: Mapping[str, int]) -> "Languages":
        """Any special token with no other role, since fine-tuned models add languages of their own."""
        tokens = [token for token in added if token["special"] and token["id"] not in role_ids.values()]
        ids = {token["content"].strip("_"): token["id"] for token in tokens}
        source = config.get("src_lang") or ("eng_Latn" if kind == "nllb" else "en")
        usual = cls(ids, role_ids["eos"], source, None, kind == "nllb" and bool(config.get("legacy_behaviour")))
        return usual.chosen(source, config.get("tgt_lang"))

    def chosen(self, source: str | None, target: str | None) -> "Languages":
        """None leaves one as it is."""
        for name, code in (("src_lang", source), ("tgt_lang", target)):
            if code is not None and not (isinstance(code, str) and code in self.ids):
                some = ", ".join(list(self.ids)[:3])
                mend = suggest(str(code), self.ids) or f" It has {len(self.ids)}, such as {some}."
                raise InputError(f"{name}={code!r} is none of this tokenizer's languages.{mend}")
        return replace(self, source=source or self.source, target=target or self.target)

    def templates(self, code: str) -> dict[str, Template]:
        language, end = Slot(None, self.ids[code]), Slot(None, self.end)
        before, after = ((), (end, language)) if self.comes_last else ((language,), (end,))
        return {"single": Template((*before, Slot(0), *after)), "pair": Template((*before, Slot(0), Slot(1), *after))}
