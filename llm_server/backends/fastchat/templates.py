"""Builds a chat prompt from the conversation template that a FastChat worker hands out."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from llm_server.protocol.errors import ApiError, MalformedOutput, bad_field
from llm_server.protocol.jsonio import Json


@dataclass(frozen=True)
class _Layout:
    """Format strings. `end` is `sep` after the first, third... turn, and `sep2` after the others."""

    head: str
    turn: str
    opening: str  # a turn that the model is to write
    bare_head: str | None = None  # in place of `head` where there is no system text
    before_pair: str = ""
    after_pair: str = ""


_COLON = "{role}: {text}{sep}"
_WIDE_COLON = "\uff1a"
_LAYOUTS = MappingProxyType(
    {
        "colon": _Layout("{system}{sep}", _COLON, "{role}:"),
        "colon-two": _Layout("{system}{sep}", "{role}: {text}{end}", "{role}:"),
        "colon-space": _Layout("{system}{sep}", _COLON, "{role}: "),
        "plain": _Layout("{system}", "{role}{text}{sep}", "{role}"),
        "plain-two": _Layout("{system}", "{role}{text}{end}", "{role}"),
        "newline": _Layout("{system}{sep}", "{role}\n{text}{sep}", "{role}\n", ""),
        "llama-2": _Layout("{system}", "{role} {text}{end}", "{role}", "[INST] "),
        "chatglm": _Layout(
            "{system}{sep}", "{role}" + _WIDE_COLON + "{text}{sep}", "{role}" + _WIDE_COLON, "", "[Round {round}]{sep}"
        ),
        "chatml": _Layout("{system}{sep}\n", "{role}\n{text}{sep}\n", "{role}\n", ""),
        "intern": _Layout("{system}", "{role}:{text}{end}\n", "{role}:", before_pair="<s>"),
        "dolly": _Layout("{system}", "{role}:\n{text}{end}", "{role}:\n", after_pair="\n\n"),
        "rwkv": _Layout("{system}", "{role}: {text}\n\n", "{role}:"),
        "phoenix": _Layout("{system}", "{role}: <s>{text}</s>", "{role}: <s>"),
        "robin": _Layout("{system}{sep}", "{role}:\n{text}{sep}", "{role}:\n"),
        "falcon": _Layout("{system}{sep}", _COLON, "{role}:", ""),
        "chatglm3": _Layout("{system}", "{role}\n{text}", "{role}", ""),
        "deepseek": _Layout("{system}", "{role}: {text}{end}", "{role}:"),
        "metamath": _Layout("{system}{sep}", "{role}:\n{text}{sep}", "{role}: {sep2}", ""),
        "yuan": _Layout("{system}{sep2}", "{text}<n>", "{sep}", ""),
    }
)
# Workers name a layout by its position, from 1, in FastChat 0.2.36's list.
_NUMBERED: tuple[str | None, ...] = tuple(_LAYOUTS)
# Later FastChat code, known by its field `system_message_vision`, has Llama 3's layout as number 8.
_RENUMBERED = (*_NUMBERED[:7], None, *_NUMBERED[7:])
_BARE_WITHOUT_MESSAGE = ("llama-2", "falcon", "chatglm3", "yuan")  # the others look at the filled-in system template


class Conversation:
    def __init__(self, fields: Any) -> None:
        try:
            self._name = str(fields.get("name"))
            self._system_template = _text(fields.get("system_template", "{system_message}"))
            self._system_message = _text(fields.get("system_message"))
            self._user, self._assistant = map(_text, fields["roles"][:2])
            self._examples = [(_text(role), _text(text)) for role, text in fields.get("messages") or ()]
            self._separators = {"sep": _text(fields.get("sep")), "sep2": _text(fields.get("sep2"))}
            stop = fields.get("stop_str") or []
            self.stop = [_text(text) for text in ([stop] if isinstance(stop, str) else stop)]
            self.stop_token_ids = [int(token) for token in fields.get("stop_token_ids") or ()]
            number = int(fields["sep_style"])
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
            raise MalformedOutput("its conversation template has the wrong shape") from None
        styles = _RENUMBERED if "system_message_vision" in fields else _NUMBERED
        self._style = styles[number - 1] if 1 <= number <= len(styles) else None

    @property
    def is_understood(self) -> bool:
        return self._style is not None

    def prompt(self, messages: list[Json]) -> str:
        """Ends where the assistant's reply begins. Each message's content is a string."""
        if (style := self._style) is None:
            problem = f"This model's conversation template ({self._name[:100]}) has a layout that the proxy lacks."
            raise ApiError(
                400, f"{problem} Use /v1/completions, or ask the admin to set a chat_template.", "no_template"
            )
        layout, instructions, turns = _LAYOUTS[style], [], list(self._examples)
        for index, message in enumerate(messages):
            if message["role"] == "system":
                instructions.append(message["content"])
            elif message["role"] in ("user", "assistant"):
                turns.append((self._user if message["role"] == "user" else self._assistant, message["content"]))
            else:
                raise bad_field(f"messages[{index}].role", "must be system, user or assistant for this model")
        instruction = "\n\n".join(instructions) if instructions else self._system_message
        system = self._system_template.replace("{system_message}", instruction)
        is_bare = layout.bare_head is not None and not (instruction if style in _BARE_WITHOUT_MESSAGE else system)
        parts = [(layout.bare_head or "" if is_bare else layout.head).format(system=system, **self._separators)]
        parts += [self._turn(style, index, role, text) for index, (role, text) in enumerate(turns)]
        before = "".join(parts).removesuffix("<n>" if style == "yuan" else "")
        return before + self._turn(style, len(turns), self._assistant, None)

    def _turn(self, style: str, index: int, role: str, text: str | None) -> str:
        layout, is_second = _LAYOUTS[style], index % 2 == 1
        if text is None:
            form = layout.opening
        elif style == "llama-2" and index == 0:
            form = "{text} "  # the head has opened this turn
        elif style == "metamath" and is_second:
            form = "{role}: {sep2}{text}"
        else:
            form = layout.turn + (layout.after_pair if is_second else "")
        if style == "rwkv" and text:
            text = text.replace("\r\n", "\n").replace("\n\n", "\n")  # a blank line would end the turn
        return (form if is_second else layout.before_pair + form).format(
            role=role,
            text=text,
            end=self._separators["sep2" if is_second else "sep"],
            round=index // 2 + (self._name == "chatglm2"),
            **self._separators,
        )


def _text(value: Any) -> str:
    if value is not None and not isinstance(value, str):
        raise TypeError
    return value or ""
