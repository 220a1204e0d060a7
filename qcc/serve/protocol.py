"""The bodies of requests. A field that is not here could change the answer, so it is refused."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from qcc.llm.options import SAMPLING
from qcc.llm.prompts import are_tokens
from qcc.llm.structure.conversation import joined
from qcc.serve.errors import Refusal

MOST_CHOICES, MOST_MESSAGES, MOST_LOGPROBS = 128, 4096, 20
MOST_STOPS, LONGEST_STOP = 16, 256
_USUAL_COMPLETION = 16


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    harmless: ClassVar[Mapping[str, Any]] = {}
    """Fields that are dropped: at this value, or at any if it is `...`."""

    @model_validator(mode="before")
    @classmethod
    def _without_defaults(cls, given: Any) -> Any:
        """Clients write null for a field that they leave out."""
        if not isinstance(given, dict):
            raise ValueError("it must be a JSON object")
        return {
            name: value
            for name, value in given.items()
            if value is not None and cls.harmless.get(name) not in (..., value)
        }


class StreamOptions(_Fields):
    harmless: ClassVar = {"include_obfuscation": ...}
    include_usage: bool = False


class Request(_Fields):
    harmless: ClassVar = {"model": ..., "user": ...}
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    max_tokens: int | None = Field(None, ge=0)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[
        Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]] | None,
        BeforeValidator(_listed),
    ] = Field(None, max_length=MOST_STOPS)
    # As in vLLM and llama.cpp:
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)

    def options(self, defaults: Mapping[str, Any], template: str) -> dict[str, Any]:
        """Returns those of `generate`, but for the seed."""
        given = self.model_dump(
            include={*SAMPLING, "stop", "max_tokens"} - {"seed"}, exclude_none=True
        )
        return {**defaults, **given} | ({"top_k": None} if self.top_k == -1 else {})

    def seed_of(self, choice: int) -> int | None:
        """The first choice is what `generate` gives with the seed."""
        return None if self.seed is None else self.seed % 2**64 + (choice << 64)

    def prompts(self, template: str) -> list[Any]:
        raise NotImplementedError


class TextRequest(Request):
    harmless: ClassVar = {**Request.harmless, "best_of": 1, "suffix": ""}
    prompt: Any
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)

    def options(self, defaults: Mapping[str, Any], template: str) -> dict[str, Any]:
        if self.echo and self.logprobs is not None:
            raise Refusal(400, "echo is not supported together with logprobs", "echo")
        own = {"max_tokens": _USUAL_COMPLETION, "logprobs": self.logprobs}
        return own | super().options(defaults, template)

    def prompts(self, template: str) -> list[Any]:
        prompt = self.prompt
        is_one = not isinstance(prompt, list) or not prompt or are_tokens(prompt)
        prompts = [prompt] if is_one else prompt
        if len(prompts) * self.n > MOST_CHOICES:
            raise Refusal(400, f"prompt and n ask for more than {MOST_CHOICES} choices", "prompt")
        if not all(isinstance(own, str) or are_tokens(own) for own in prompts):
            raise Refusal(400, "prompt is a string, a list of tokens, or a list of those", "prompt")
        return prompts


class Message(_Fields):
    harmless: ClassVar = dict.fromkeys(["annotations", "parsed", "cache_control"], ...)
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(joined)] = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = []
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.content is None and self.role != "assistant":
            raise ValueError("it needs a content")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant's message has tool_calls")
        return self

    def for_template(self, template: str) -> dict[str, Any]:
        role = "system" if self.role == "developer" and "developer" not in template else self.role
        own = self.model_dump(exclude_defaults=True, exclude={"refusal"})
        return own | {"role": role, "content": self.content or self.refusal or ""}


class JsonSchema(_Fields):
    harmless: ClassVar = dict.fromkeys(["name", "description", "strict"], ...)
    body: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the type "json_schema" and the field json_schema go together')
        return self

    def wanted(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.body
        return {"type": "object"} if self.type == "json_object" else None


class ChatRequest(Request):
    harmless: ClassVar = {
        **Request.harmless, "modalities": ["text"], "verbosity": "medium",
        **dict.fromkeys([
            "metadata", "store", "service_tier", "safety_identifier", "prediction",
            "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
        ], ...),
    }  # fmt: skip
    messages: list[Message] = Field(min_length=1, max_length=MOST_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    response_format: ResponseFormat = ResponseFormat()
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    chat_template_kwargs: dict[str, Any] = {}

    def options(self, defaults: Mapping[str, Any], template: str) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        schema = self.response_format.wanted()
        if schema is not None or self.tools:
            defaults = {name: value for name, value in defaults.items() if name != "stop"}
        own = {
            "logprobs": self.top_logprobs if self.logprobs else None, "json_schema": schema,
            "tools": self.tools, "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls, "template": self._switches(template),
        }  # fmt: skip
        if self.max_completion_tokens is not None:
            own["max_tokens"] = self.max_completion_tokens
        return super().options(defaults, template) | own

    def _switches(self, template: str) -> dict[str, Any]:
        switches, effort = self.chat_template_kwargs, self.reasoning_effort
        for name in (name for name in switches if name.endswith("_token")):  # a control token
            raise Refusal(
                400, f"chat_template_kwargs cannot set {name:.60}", "chat_template_kwargs"
            )
        if effort is None:
            return switches
        if "reasoning_effort" in template:
            return {"reasoning_effort": effort, **switches}
        if effort == "none" and "enable_thinking" in template:
            return {"enable_thinking": False, **switches}
        message = "reasoning_effort is not supported by this model's chat template"
        raise Refusal(400, message, "reasoning_effort", "unsupported_parameter")

    def prompts(self, template: str) -> list[Any]:
        return [[message.for_template(template) for message in self.messages]]
