"""The explorer's routes and error handlers."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cache, partial
from importlib.resources import files
from pathlib import PurePath
from typing import Any

import jinja2
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse

from headwise.edits.edit import Edit
from headwise.edits.heads import Head
from headwise.errors import InputError
from headwise.explorer.cancellation import RequestCancelledError, run_cancellable
from headwise.explorer.edit_store import EditStore, describe_settings
from headwise.explorer.middleware import STATIC_PREFIX, AccessControlMiddleware
from headwise.explorer.panels import Panels
from headwise.explorer.schemas import MAX_NEW_TOKENS, PanelRequest, Query, SaveRequest
from headwise.interpretability.lenses import Lens, resolve_lens

_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css"}  # `mimetypes` is often wrong on Windows


def _compute_heatmap(panels: Panels, body: PanelRequest, edit: Edit) -> Any:
    if body.effect == "direct":
        return panels.compute_direct_effects(body.query, edit)
    return panels.compute_total_effects(body.query, edit)


_PANEL_HANDLERS: dict[str, Callable[[Panels, PanelRequest, Edit], Any]] = {
    "next": lambda panels, body, edit: panels.predict_next_token(body.query, edit),
    "replies": lambda panels, body, edit: panels.generate_replies(body.query, edit),
    "heatmap": _compute_heatmap,
    "attention": lambda panels, body, edit: panels.compute_attention(body.query, edit, Head.parse(body.head)),
    "lens": lambda panels, body, edit: panels.decode_head_output(body.query, edit, Head.parse(body.head)),
    "sources": lambda panels, body, edit: panels.cite_sentence(body.query, edit, body.variant),
    "circuit": lambda panels, body, _: panels.decode_ov_circuit(Head.parse(body.head)),
}


def create_app(edit_store: EditStore, lens: Lens | str | None, access_token: str) -> FastAPI:
    """The app for `edit_store.model`. Without `lens`, the logit lens is built on first use."""
    model = edit_store.model
    get_lens = cache(partial(resolve_lens, model.engine, lens))
    if lens is not None:
        get_lens()  # an invalid lens is refused before the server starts
    get_panels = cache(partial(Panels, get_lens=get_lens))
    static_files = {file.name: file for file in files("headwise.explorer").joinpath("static").iterdir()}
    templates = jinja2.Environment(loader=jinja2.PackageLoader("headwise.explorer"), autoescape=True)
    app = FastAPI(openapi_url=None)
    app.add_middleware(AccessControlMiddleware, access_token=access_token)
    _add_error_handlers(app)

    @app.get("/")
    def get_page() -> Response:
        edits = edit_store.list_edits()
        config = {
            "settings": describe_settings(model),
            "headCounts": model.architecture.head_counts,
            "edits": [asdict(edit) for edit in edits],
            "initialEditPath": edits[0].path if edit_store.initial_paths else "",
            "defaultNewTokens": Query().max_new_tokens,
            "maxNewTokens": MAX_NEW_TOKENS,
        }
        return HTMLResponse(templates.get_template("explorer.html").render(model_name=model.name, config=config))

    @app.get(STATIC_PREFIX + "{name}")
    def get_static_file(name: str) -> Response:
        if name not in static_files:
            raise HTTPException(404)
        return Response(static_files[name].read_bytes(), media_type=_MEDIA_TYPES[PurePath(name).suffix])

    @app.post("/api/save")
    def save_edit(body: SaveRequest) -> Any:
        path = edit_store.save_edit(body.edit, body.name, body.system)
        return {"path": path, "edits": edit_store.list_edits()}

    @app.post("/api/{panel_name}")
    async def get_panel(panel_name: str, body: PanelRequest, request: Request) -> Any:
        if panel_name not in _PANEL_HANDLERS:
            raise HTTPException(404)

        def compute_panel() -> Any:
            edit = edit_store.build_edit(body.edit)
            panels = get_panels(edit_store.get_model(edit.provenance))
            return _PANEL_HANDLERS[panel_name](panels, body, edit)

        return await run_cancellable(model.engine, request, compute_panel)

    return app


def _add_error_handlers(app: FastAPI) -> None:
    """Return every error as one line of plain text."""

    @app.exception_handler(InputError)
    @app.exception_handler(OSError)
    @app.exception_handler(RequestCancelledError)
    async def handle_input_error(_: Request, error: Exception) -> Response:
        return PlainTextResponse(str(error), 400)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        first_error = error.errors()[0]
        return PlainTextResponse(f"{first_error['loc'][-1]}: {first_error['msg']}", 422)

    @app.exception_handler(Exception)
    async def handle_internal_error(_: Request, error: Exception) -> Response:
        return PlainTextResponse(f"the explorer failed with {error!r:.300}; its terminal has the traceback", 500)
