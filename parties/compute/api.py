"""A compute party's API: members' requests over HTTPS, and links from sites and other parties."""

import contextlib
import time
from collections.abc import Callable
from typing import Annotated

from fastapi import FastAPI, Path, Query, Request, Response, WebSocket, WebSocketDisconnect

from parties import channel, endpoints, passes
from parties.compute.board_routes import add_board_routes
from parties.compute.changeover import Changeover
from parties.compute.connection_limiter import ConnectionLimiter, ends_of
from parties.compute.jobs import PartyJobs
from parties.compute.reception import Reception
from parties.web import answer_with_problems, read_body
from protocols import limits
from protocols.consortium.messages import JOB_PATTERN, About, Message, Order, Signed
from protocols.errors import InvalidRequest, ProtocolError, SmpcError
from protocols.version import VERSION

_MSGPACK = "application/vnd.msgpack"
_Job = Annotated[str, Path(pattern=JOB_PATTERN)]


class ServerSocket:
    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket

    async def send(self, data: bytes) -> None:
        try:
            await self._websocket.send_bytes(data)
        except (WebSocketDisconnect, RuntimeError):
            raise ConnectionError from None

    async def receive(self) -> bytes:
        message = await self._websocket.receive()
        if message["type"] == "websocket.disconnect":
            raise ConnectionError
        return message.get("bytes") or b""


def _packed(message: Message) -> Response:
    return Response(message.encode(), media_type=_MSGPACK)


async def _signed_order(request: Request) -> Signed:
    try:
        signed = Signed.decode(await read_body(request, 2 * limits.REQUEST_BYTES))
        Order.decode(signed.content)
    except ProtocolError as error:
        raise InvalidRequest(str(error)) from None
    return signed


def create_app(
    jobs: PartyJobs, limiter: ConnectionLimiter, changeover: Changeover, saw_mismatch: Callable[[], None]
) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    answer_with_problems(app)
    add_board_routes(app, changeover.board, limiter)
    manifest, name, reception = jobs.definition.manifest, jobs.identity.name, Reception(jobs)

    def admitted(request: Request) -> str:
        """The member who asks. TLS ends here, so one pass vouches for the whole connection."""
        member = limiter.member_at(ends_of(request))
        if member is None:
            try:
                member = passes.verify(request.headers.get("authorization", ""), manifest, name, time.time())
            except SmpcError:
                jobs.counters.add("turned_away_total", reason="identity")
                raise
            limiter.recognise(ends_of(request), member)
        limiter.count_request(member)
        return member

    @app.get(endpoints.ABOUT_PATH)
    async def about() -> Response:
        return _packed(About(version=VERSION, manifest=manifest.digest, edition=manifest.edition, time=time.time()))

    binary = {
        "required": True,
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }

    @app.post(endpoints.JOBS_PATH, openapi_extra={"requestBody": binary})
    async def run(request: Request) -> Response:
        analyst = admitted(request)
        signed = await _signed_order(request)
        with changeover.attending(Order.decode(signed.content).job, starts=True):
            return _packed(await reception.run(analyst, signed))

    @app.post(endpoints.QUEUE_PATH, openapi_extra={"requestBody": binary})
    async def queue(request: Request) -> Response:
        analyst = admitted(request)
        reception.queue(analyst, await _signed_order(request))
        return Response(status_code=204)

    @app.get(endpoints.HOLDINGS_PATH)
    async def holdings(request: Request) -> Response:
        return _packed(jobs.store.holdings(admitted(request)))

    @app.get(endpoints.JOBS_PATH)
    async def listing(request: Request, last: Annotated[int, Query(ge=1, le=endpoints.MOST_LISTED)] = 20) -> Response:
        return _packed(reception.listing(admitted(request), last))

    @app.get(endpoints.JOBS_PATH + "/{job}")
    async def fetch(request: Request, job: _Job) -> Response:
        with changeover.attending(job, starts=False):
            return _packed(await reception.fetch(admitted(request), job))

    @app.delete(endpoints.JOBS_PATH + "/{job}")
    async def cancel(request: Request, job: _Job) -> Response:
        reception.cancel(admitted(request), job)
        return Response(status_code=204)

    @app.get(endpoints.JOBS_PATH + "/{job}/progress")
    async def progress(request: Request, job: _Job) -> Response:
        return Response(reception.progress(admitted(request), job), media_type="text/plain")

    @app.get(endpoints.JOBS_PATH + "/{job}/recorded")
    async def recorded(request: Request, job: _Job) -> Response:
        return Response("yes" * await reception.is_recorded(admitted(request), job), media_type="text/plain")

    @app.post(endpoints.STUDIES_PATH, openapi_extra={"requestBody": binary})
    async def submit_study(request: Request) -> Response:
        analyst = admitted(request)
        try:
            delivery = jobs.studies.put(analyst, Signed.decode(await read_body(request, 2 * limits.STUDY_BYTES)))
        except ProtocolError as error:
            raise InvalidRequest(str(error)) from None
        jobs.hub.send(manifest.site_names, delivery)
        return Response(status_code=204)

    @app.get(endpoints.STUDIES_PATH)
    async def studies(request: Request) -> Response:
        return _packed(jobs.studies.listing(admitted(request)))

    @app.get(endpoints.ROLL_PATH)
    async def roll(request: Request) -> Response:
        return _packed(await reception.roll(admitted(request)))

    @app.get(endpoints.CHECKPOINTS_PATH)
    async def checkpoints(
        request: Request, member: str, after: Annotated[int, Query(ge=0, lt=1 << 62)] = 0
    ) -> Response:
        admitted(request)
        return _packed(jobs.store.held(member, after))

    @app.websocket(endpoints.LINK_PATH)
    async def link(websocket: WebSocket) -> None:
        await websocket.accept()
        try:
            peer = await channel.admit(
                ServerSocket(websocket), manifest, name, lambda member: limiter.recognise(ends_of(websocket), member)
            )
        except (ConnectionError, SmpcError) as error:
            if isinstance(error, SmpcError) and error.rule == endpoints.EDITION:
                saw_mismatch()
            # Counted and not logged, or strangers could fill the log. The peer has been told why.
            jobs.counters.add("turned_away_total", reason="identity")
        else:
            await peer.serve(jobs)
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):
            await websocket.close()

    return app
