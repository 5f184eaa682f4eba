"""Builds the web app: Gradio serves the frame and its scripts, and carries their requests to the tabs."""

import hashlib
import os
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI
from fastapi.responses import FileResponse, Response

from etude.errors import UserError
from etude.ui.chats import Chats
from etude.ui.library import Library
from etude.ui.pages import Pages
from etude.ui.views import render

_STATIC = Path(__file__).parent / "static"
_SCRIPTS = ("morph.js", "stored.js", "form.js", "page.js")
# System fonts, since Gradio's themes would download theirs.
_FONTS = ["system-ui", "-apple-system", "Segoe UI", "Roboto", "Liberation Sans", "sans-serif"]
_CODE_FONTS = ["ui-monospace", "SFMono-Regular", "Menlo", "Consolas", "Liberation Mono", "monospace"]


def build_app(library: Library, chats: Chats) -> FastAPI:
    pages = Pages(library, chats)

    def draw(sent: dict[str, Any]) -> dict[str, Any]:
        return pages.draw(sent)

    def act(sent: dict[str, Any]) -> dict[str, Any]:
        return pages.act(sent)

    project = hashlib.sha256(os.fsencode(f"{Path.cwd()}\n{library.root}")).hexdigest()[:16]
    with gr.Blocks(title="Etude", analytics_enabled=False, fill_width=True) as blocks:
        gr.HTML(
            str(render("frame.html", folder=library.title, project=project)),
            js_on_load="\n".join((_STATIC / name).read_text(encoding="utf-8") for name in _SCRIPTS),
            server_functions=[draw, act],
            elem_classes="etude",
            apply_default_css=False,
        )

    app = FastAPI(openapi_url=None)

    @app.get("/image")
    def image(run: str, name: str) -> Response:
        try:
            file = library.open(run).file(name)
        except UserError:
            return Response(status_code=404)
        is_image = file.suffix in (".png", ".jpg") and Path(name).parent.name == "images" and file.is_file()
        return FileResponse(file) if is_image else Response(status_code=404)

    theme = gr.themes.Base(primary_hue="indigo", neutral_hue="slate", font=_FONTS, font_mono=_CODE_FONTS)
    mounted: FastAPI = gr.mount_gradio_app(
        app,
        blocks,
        "/",
        theme=theme,
        css_paths=_STATIC / "page.css",
        favicon_path=str(_STATIC / "icon.svg"),
        footer_links=[],
        run_history=False,
        ssr_mode=False,
        mcp_server=False,
        pwa=False,
        enable_monitoring=False,
        show_error=False,
    )
    return mounted
