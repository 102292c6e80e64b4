"""Says in a reply which of the request's texts were cut."""

from typing import Any

import msgspec

from shoal.serve.exchange import Reply
from shoal.serve.models.rows import Scored


def reply_for(scored: Scored, content: dict[str, Any]) -> Reply:
    if scored.cut:
        content["truncated"] = scored.cut
    body = msgspec.json.encode(content)
    return Reply(body, headers=cut_header(scored), prompt_tokens=sum(scored.tokens))


def cut_header(scored: Scored) -> dict[str, str]:
    return {"shoal-truncated": str(len(scored.cut))} if scored.cut else {}
