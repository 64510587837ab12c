"""A job-queue worker for language models. These names are the public Python interface."""

import sys

from lmworker.client.asynchronous import AsyncClient, AsyncJob
from lmworker.client.blocking import Client, Job
from lmworker.errors import (
    Cancelled,
    ConfigError,
    Conflict,
    ContextLength,
    EngineError,
    Error,
    Expired,
    InvalidRequest,
    ModelChanged,
    NotFound,
    QueueFull,
    QuotaExceeded,
    TooLarge,
    Unavailable,
    Unsupported,
    WaitTimeout,
    WorkerLost,
)
from lmworker.protocol.events import (
    ChunkEvent,
    DoneEvent,
    ErrorEvent,
    Event,
    ResumeEvent,
    StartEvent,
)
from lmworker.protocol.requests import Message
from lmworker.protocol.results import (
    CachePrefillResult,
    Capabilities,
    DetokenizeResult,
    EmbedResult,
    GenerateResult,
    Ranked,
    RenderResult,
    RerankResult,
    Timings,
    TokenizeResult,
    TokenLogprobs,
    ToolCall,
)
from lmworker.protocol.tenants import JobSummary, Limits, Position, Tenant, Usage, UsageRow
from lmworker.protocol.webhooks import Webhook

# A pickle names its class's module, and earlier releases had these two at the top.
sys.modules["lmworker.events"] = sys.modules[ChunkEvent.__module__]
sys.modules["lmworker.results"] = sys.modules[GenerateResult.__module__]

__all__ = [
    "AsyncClient", "AsyncJob", "CachePrefillResult", "Cancelled", "Capabilities", "ChunkEvent",
    "Client", "ConfigError", "Conflict", "ContextLength", "DetokenizeResult", "DoneEvent",
    "EmbedResult", "EngineError", "Error", "ErrorEvent", "Event", "Expired", "GenerateResult",
    "InvalidRequest", "Job", "JobSummary", "Limits", "Message", "ModelChanged", "NotFound",
    "Position", "QueueFull", "QuotaExceeded", "Ranked", "RenderResult", "RerankResult",
    "ResumeEvent", "StartEvent", "Tenant", "Timings", "TokenLogprobs", "TokenizeResult", "TooLarge",
    "ToolCall", "Unavailable", "Unsupported", "Usage", "UsageRow", "WaitTimeout", "Webhook",
    "WorkerLost",
]  # fmt: skip
