"""Builds the web app from its tabs."""

from pathlib import Path

import gradio as gr
from fastapi import FastAPI
from fastapi.responses import FileResponse, Response

from etude.errors import UserError
from etude.ui.chats import Chats
from etude.ui.library import Library
from etude.ui.pages.chat import chat_page
from etude.ui.pages.new_run import new_run_page
from etude.ui.pages.runs import runs_page
from etude.ui.pages.samples import samples_page
from etude.ui.views import STATIC, Visit, render

# System fonts, since Gradio's themes would download theirs.
_FONTS = ["system-ui", "-apple-system", "Segoe UI", "Roboto", "Liberation Sans", "sans-serif"]
_CODE_FONTS = ["ui-monospace", "SFMono-Regular", "Menlo", "Consolas", "Liberation Mono", "monospace"]


def build_app(library: Library, chats: Chats) -> FastAPI:
    with gr.Blocks(title="Etude", analytics_enabled=False, fill_width=True) as blocks:
        visit = gr.State(Visit())
        gr.HTML(render("header.html", folder=library.title), js_on_load=None, apply_default_css=False)
        with gr.Tabs() as tabs:
            with gr.Tab("New run", id="new"):
                started = new_run_page(library, visit)
            with gr.Tab("Runs", id="runs") as tab:
                runs_page(library, visit, tab, also_on=[started.then, blocks.load])
            with gr.Tab("Samples", id="samples") as tab:
                samples_page(library, visit, tab)
            with gr.Tab("Chat", id="chat") as tab:
                chat_page(library, chats, visit, tab)
        started.then(lambda visit: gr.Tabs(selected="runs") if visit.just_started else gr.skip(), visit, tabs)
        blocks.load(lambda: gr.Tabs(selected="runs") if library.names() else gr.skip(), None, tabs)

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
        css_paths=STATIC / "page.css",
        favicon_path=str(STATIC / "icon.svg"),
        footer_links=[],
        run_history=False,
        ssr_mode=False,
        mcp_server=False,
        pwa=False,
        enable_monitoring=False,
        show_error=False,
    )
    return mounted
