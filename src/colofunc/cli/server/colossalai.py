"""ColossalAI's `POST /generation`."""

from typing import Any

from pydantic import Field

from colofunc.cli.server.protocol import Body, Served
from colofunc.cli.server.service import Item, Order


class Generation(Body):
    prompt: str
    max_tokens: int | None = Field(None, ge=1)
    top_k: int | None = None
    top_p: float | None = None
    temperature: float | None = None

    def items(self, served: Served) -> list[Item]:
        return [self.item(served, usual=64, **dict(self))]

    def reply(self, served: Served, order: Order) -> Any:
        return {"text": self.prompt + order.requests[0].text}
