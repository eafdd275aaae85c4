"""Mocks of hosted judges. Each has the shapes, statuses and limits that its provider documents or its users report.

A mock takes a request, and returns (status, body), or None to leave the answer to the fair judge.
"""

import json


def error(status, message, /, **fields):
    return status, {"error": {"message": message, **fields}}


def choices_in(schema):
    if not isinstance(schema, dict):
        return 0
    return len(schema.get("enum", [])) + sum(map(choices_in, schema.values()))


def openai(body, headers):
    if "max_tokens" in body:
        return error(400, "Unsupported parameter: 'max_tokens'.", code="unsupported_parameter")
    if body.get("max_completion_tokens", 9999) < 100:  # GPT-5 thinks first
        return error(400, "Could not finish the message because max_tokens or model output limit was reached.")
    if choices_in(body.get("response_format")) > 1000:
        return error(400, "Expected at most 1000 enum values in total.")
    return None


def azure(body, headers):
    if "maxLength" in json.dumps(body.get("response_format")):
        return error(400, "Invalid schema for response_format: 'maxLength' is not permitted.")
    return None if headers["api-key"] else error(401, "Access denied due to invalid subscription key.")


def gemini(body, headers):
    if "max_completion_tokens" in body:
        return 200, {"choices": [{"finish_reason": "length", "message": {"role": "assistant"}}]}
    if choices_in(body.get("response_format")) > 200:
        return 400, [error(400, "The specified schema produces a constraint that has too many states.")[1]]
    return None


def mistral(body, headers):
    if "max_completion_tokens" in body:
        detail = [{"type": "extra_forbidden", "loc": ["body", "max_completion_tokens"]}]
        return 422, {"object": "error", "message": {"detail": detail}, "type": "invalid_request_error"}
    return None


def vllm(body, headers):
    if "max_completion_tokens" in body:
        return 200, {"choices": [{"message": {"content": None, "reasoning": "The user"}}]}
    return None


def as_any_other(body, headers):
    return None


WORKING = {"openai": openai, "azure": azure, "gemini": gemini, "mistral": mistral, "vllm": vllm}
WORKING |= dict.fromkeys(["anthropic", "openrouter", "ollama"], as_any_other)


def gemini_limit(period):
    details = [{"violations": [{"quotaId": f"GenerateRequestsPer{period}PerProjectPerModel"}]}, {"retryDelay": "0.2s"}]
    return 429, [error(429, "You exceeded your current quota.", status="RESOURCE_EXHAUSTED", details=details)[1]]


RATE_LIMITED = {
    "openai": error(429, "Rate limit reached on tokens per min (TPM).", code="rate_limit_exceeded"),
    "azure": error(429, "Requests have exceeded token rate limit of your current pricing tier.", code="429"),
    "gemini": gemini_limit("Minute"),
    "anthropic": error(429, "This request would exceed your rate limit.", type="rate_limit_error"),
    "mistral": (429, {"object": "error", "message": "Service tier capacity exceeded for this model."}),
    "openrouter": (200, error(429, "The model is temporarily rate-limited upstream.", code=429)[1]),
}
OUT_OF_QUOTA = {
    "openai": error(429, "You exceeded your current quota.", code="insufficient_quota"),
    "gemini": gemini_limit("Day"),
    "anthropic": error(400, "Your credit balance is too low.", type="invalid_request_error"),
    "openrouter": error(402, "Insufficient credits.", code=402),
}
