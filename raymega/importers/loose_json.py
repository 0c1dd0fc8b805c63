"""JSON as people write it: with comments and trailing commas."""

import json
import re
from typing import Any

from raymega.display import format_bytes
from raymega.errors import UserError

MAX_LOOSE_BYTES = 2**16  # json5 is pure Python, and hundreds of times slower than json
MAX_DEPTH = 32


def parse_json(text: str, name: str) -> dict[str, Any]:
    depth = 0
    for bracket in re.findall(r"[\[\]{}]", text):
        depth += 1 if bracket in "[{" else -1
        if depth > MAX_DEPTH:
            raise UserError(f"{name} nests over {MAX_DEPTH} deep; is it the right file?")
    try:
        data = json.loads(text)
    except ValueError:
        data = _parse_loosely(text, name)
    if not isinstance(data, dict):
        raise UserError(f"{name} is not a JSON object; is it the right file?")
    return data


def _parse_loosely(text: str, name: str) -> Any:
    import json5

    if len(text) > MAX_LOOSE_BYTES:
        raise UserError(f"{name} is not plain JSON and is over {format_bytes(MAX_LOOSE_BYTES)}; shorten it")
    try:
        return json5.loads(text)
    except (ValueError, RecursionError) as error:
        problem = re.sub(r"^<string>:(\d+)", r", line \1:", str(error))
        raise UserError(f"{name}{'' if problem[:1] == ',' else ': '}{problem}; correct the JSON there") from None
