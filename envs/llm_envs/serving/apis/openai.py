"""What OpenAI's two APIs share: content parts, errors and the list of models."""

from typing import Any

from llm_envs.serving.apis.fields import Json, image_part, joined, objects, text_at, typed, unsupported
from llm_envs.serving.protocol import Account, Refusal

HARMLESS = (
    *("metadata", "user", "safety_identifier", "service_tier", "store", "stream_options"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
"""Most templates drop a developer's message. Those that have the role also use it for a system message."""


def read_content(content: Any, place: str) -> str | list[Json]:
    if type(content) is str:
        return content
    parts: list[str | Json] = []
    for part, at in objects(typed(content, place, str, list), place):
        match part.get("type"):
            case "text" | "input_text" | "output_text":
                parts.append(text_at(part, "text", at))
            case "refusal":
                parts.append(text_at(part, "refusal", at))
            case "image_url" | "input_image" | "image":
                key = next((key for key in ("image", "url", "path", "file_id") if part.get(key)), "image_url")
                url = part.get(key)
                parts.append(image_part(url.get("url") if isinstance(url, dict) else url, f"{at}.{key}"))
            case kind:
                unsupported(f"{at}.type", kind)
    return joined(parts)


def error(refusal: Refusal) -> Json:
    status, code = refusal.cause.value
    kind = {429: "rate_limit_error", 500: "server_error"}.get(status, "invalid_request_error")
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.field, "code": code}}


def model(account: Account, name: str) -> Json:
    listed = {"id": name, "object": "model", "created": 0, "owned_by": "llm-data"}
    return listed | {"max_model_len": account.context_length}


def models(account: Account) -> Json:
    return {"object": "list", "data": [model(account, account.model)]}
