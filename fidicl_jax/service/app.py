"""The HTTP interface: its routes, its bodies and its limits."""

import asyncio
import secrets
import time
from dataclasses import dataclass
from importlib.metadata import version
from typing import Annotated, Any, Literal

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect

from fidicl_jax.errors import InputError, quote
from fidicl_jax.predict.fit_state import FitState
from fidicl_jax.predict.inputs import read_items
from fidicl_jax.predict.prediction import Prediction
from fidicl_jax.service.batcher import Batcher
from fidicl_jax.service.metrics import Metrics
from fidicl_jax.service.reloading import Reloader

_READ_SECONDS = 30  # or a client that stalls would keep its place in the queue
_RETRY = {"Retry-After": "1"}
Label = str | bool | int | float


@dataclass(frozen=True)
class Limits:
    rows: int  # of a request
    bytes: int  # of its body
    queue: int  # requests that are being read, are waiting or are being answered


class Query(BaseModel):
    """Give either `texts` or `rows`."""

    model_config = ConfigDict(extra="forbid")

    texts: list[str | None] | None = Field(None, fail_fast=True)
    rows: list[dict[str, Any]] | None = Field(
        None, fail_fast=True, description="Each has the columns that the classifier reads."
    )


class Decision(BaseModel):
    label: Label | list[Label] | None
    confidence: float | None
    runner_up: Label | None
    reason: Literal["doubt", "far", "empty"] | None = Field(description="Why it has no label.")
    probabilities: dict[str, float] | None


class Answer(BaseModel):
    predictions: list[Decision]


_PREDICT_DOCS: dict[str, Any] = {
    # The route reads its body itself, since FastAPI would read one of any size.
    "openapi_extra": {
        "requestBody": {
            "required": True,
            "content": {
                "application/json": {
                    "schema": Query.model_json_schema(),
                    "example": {"texts": ["I was charged twice."]},
                }
            },
        }
    },
    "responses": {
        400: {"description": "The body is not JSON."},
        401: {"description": "The bearer token is missing or wrong."},
        413: {"description": "The body or its number of rows is past the limit."},
        422: {"description": "The body has the wrong shape, or a row lacks a column."},
        503: {"description": "It is warming up, or its queue is full. See Retry-After."},
    },
}


def make_app(
    source: Reloader, batcher: Batcher, metrics: Metrics, limits: Limits, token: str | None
) -> FastAPI:
    app, in_flight = FastAPI(title="fidicl", version=version("fidicl-jax"), redoc_url=None), 0
    metrics.in_flight.set_function(lambda: in_flight)

    async def authorise(
        given: Annotated[
            HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))
        ],
    ) -> None:
        if not (
            given and token and secrets.compare_digest(given.credentials.encode(), token.encode())
        ):
            metrics.requests.labels(401).inc()
            raise HTTPException(
                401, "the bearer token is missing or wrong", {"WWW-Authenticate": "Bearer"}
            )

    guards = [Depends(authorise)] if token else []

    def current() -> FitState:
        if source.current is None:
            raise HTTPException(503, "the classifier is warming up", _RETRY)
        return source.current

    async def answer(request: Request) -> list[dict[str, Any]]:
        inputs, fit = _inputs(await _body(request, limits.bytes), limits.rows), current()
        try:
            items = list(read_items(inputs, fit.predictor.prompt, "row", is_quiet=True))
            for item in items:
                fit.predictor.task.check_vector(item)
            found = await asyncio.wrap_future(batcher.submit(fit, items)) if items else []
        except InputError as error:
            raise HTTPException(422, str(error)) from None
        decisions = [fit.decision(one) | {"probabilities": _probabilities(one)} for one in found]
        for decision in decisions:
            metrics.rows.labels(decision["reason"] or "none").inc()
        return decisions

    @app.post("/predict", response_model=Answer, dependencies=guards, **_PREDICT_DOCS)
    async def predict(request: Request) -> Any:
        """Classifies texts, or rows of columns, and answers in the same order."""
        nonlocal in_flight
        in_flight, began, status = in_flight + 1, time.monotonic(), 500
        try:
            if in_flight > limits.queue:
                raise HTTPException(503, f"{limits.queue:,} requests are waiting already", _RETRY)
            decisions, status = await answer(request), 200
            metrics.seconds.observe(time.monotonic() - began)
            return {"predictions": decisions}
        except HTTPException as refusal:
            status = refusal.status_code
            raise
        finally:
            in_flight -= 1
            metrics.requests.labels(status).inc()

    @app.get("/health", responses={503: {"description": "It is warming up."}})
    async def health() -> dict[str, str]:
        """Answers 200 once the classifier is warm. It needs no token."""
        current()
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response, dependencies=guards)
    async def prometheus() -> Response:
        """Gives metrics in Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _body(request: Request, most: int) -> bytes:
    too_large = HTTPException(413, f"the body is past the limit of {most:,} bytes")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_READ_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(
            408, f"the body did not arrive within {_READ_SECONDS} seconds"
        ) from None
    return bytes(body).removeprefix(b"\xef\xbb\xbf")  # Windows tools write a byte-order mark


def _inputs(body: bytes, most: int) -> list[Any]:
    try:
        query = Query.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        if first["type"] == "json_invalid":
            raise HTTPException(400, first["msg"]) from None
        where = quote(".".join(map(str, first["loc"]))) if first["loc"] else "the body"
        raise HTTPException(422, f'{where}: {first["msg"]}; send "texts" or "rows"') from None
    if (query.texts is None) == (query.rows is None):
        raise HTTPException(422, 'the body must have either "texts" or "rows"')
    inputs: list[Any] = query.texts or query.rows or []
    if len(inputs) > most:
        raise HTTPException(413, f"{len(inputs):,} rows are past the limit of {most:,} a request")
    return inputs


def _probabilities(found: Prediction | None) -> dict[str, float] | None:
    return found and dict(zip(found.choices, found.probabilities.tolist(), strict=True))
