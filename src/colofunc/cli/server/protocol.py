"""What the routes share: a body's fields become the engine's requests, and their results become a reply."""

import json
import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError

import colofunc as cf
from colofunc.cli.options import suggestion
from colofunc.cli.server.service import Item, Order, Refusal, Service
from colofunc.cli.source import Source

MOST_PROMPTS = 128
_MOST_FIELDS = 64
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(frozen=True)
class Served:
    name: str
    model: Source
    service: Service


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LEAST_LOGPROB)


class Fields(BaseModel):
    """They check types. The engine checks the ranges, since it knows them."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class Body(Fields):
    """One route's request."""

    spelling: ClassVar[dict[str, str]] = {}  # of the engine's names, where the route has others

    @classmethod
    def parse(cls, data: bytes) -> "Body":
        try:
            given = json.loads(data)
        except RecursionError:
            raise Refusal(400, "The body is nested too deeply.") from None
        except ValueError as error:
            raise Refusal(400, f"The body is not JSON: {error}.") from None
        if not isinstance(given, dict) or len(given) > _MOST_FIELDS:
            raise Refusal(400, f"The body must be a JSON object, with some of {', '.join(cls.model_fields)}.")
        for name in given.keys() - cls.model_fields.keys():
            hint, shown = suggestion(name[:64], cls.model_fields), ascii(name[:64])[1:-1]
            raise Refusal(400, f"{shown} is not a field. {hint}They are {', '.join(cls.model_fields)}.", shown)
        given |= {name: int(x) for name, x in given.items() if type(x) is float and x.is_integer()}  # 5.0 is 5
        try:
            return cls.model_validate({name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            path = ".".join(map(str, first["loc"]))[:128]
            raise Refusal(400, f"{path}: {first['msg']}.", str(first["loc"][0])) from None

    @property
    def streams(self) -> bool:
        return False

    def items(self, served: Served) -> list[Item]:
        raise NotImplementedError

    def reply(self, served: Served, order: Order) -> Any:
        """The JSON value, once all requests are done."""
        raise NotImplementedError

    def events(self, served: Served, order: Order) -> AsyncIterator[Any]:
        """JSON values in place of `reply`, if it `streams`."""
        raise NotImplementedError

    def item(self, served: Served, prompt: Any, usual: int, start: Sequence[int] | None = None, **asked: Any) -> Item:
        """A setting that is None keeps the engine's default."""
        asked = {name: value for name, value in asked.items() if value is not None}
        try:
            return served.model.checked(served.service.engine, prompt, usual, start, **asked)
        except cf.Error as error:
            name, rest = re.split(r"(?=\W)", str(error), maxsplit=1)
            name = self.spelling.get(name, name)
            raise Refusal(400, name + rest, name) from None
