"""The routes, with a module for each API."""

from lmworker.gateway.routes import (
    batches,
    completions,
    files,
    jobs,
    messages,
    responses,
    retrieval,
    service,
)

ROUTES = [
    route
    for module in (service, jobs, completions, responses, messages, retrieval, files, batches)
    for route in module.routes
]
