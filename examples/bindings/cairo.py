"""cairo: its own counts, a buffer that the library keeps, and a callback that runs inside free.

A surface and the contexts that draw on it have one lock. So has a surface that they draw from.
"""

from collections.abc import Buffer
from typing import Any, BinaryIO, Self

import pyobjpreserve as po
from pyobjpreserve import bind

from .loader import callback, load, read, string, writable

DECLARATIONS = """
    const char *cairo_status_to_string(int status);
    void *cairo_surface_reference(void *surface);
    void cairo_surface_destroy(void *surface);
    void cairo_surface_finish(void *surface);
    int cairo_surface_status(void *surface);
    void *cairo_image_surface_create(int format, int width, int height);
    void *cairo_image_surface_create_for_data(void *, int format, int width, int height, int row);
    void *cairo_image_surface_get_data(void *surface);
    void *cairo_pdf_surface_create_for_stream(void *write, size_t, double width, double height);
    void *cairo_toy_font_face_create(const char *family, int slant, int weight);
    const char *cairo_toy_font_face_get_family(void *font);
    void *cairo_font_face_reference(void *font);
    void cairo_font_face_destroy(void *font);
    int cairo_font_face_status(void *font);
    void *cairo_create(void *surface);
    void cairo_destroy(void *context);
    int cairo_status(void *context);
    void *cairo_get_target(void *context);
    void *cairo_get_font_face(void *context);
    void cairo_set_font_face(void *context, void *font);
    void cairo_set_source_rgb(void *context, double red, double green, double blue);
    void cairo_set_source_surface(void *context, void *surface, double x, double y);
    void cairo_move_to(void *context, double x, double y);
    void cairo_rectangle(void *context, double x, double y, double width, double height);
    void cairo_fill(void *context);
    void cairo_paint(void *context);
    void cairo_show_text(void *context, const char *text);
    void cairo_show_page(void *context);
"""
lib = load("cairo", DECLARATIONS)
ARGB32, SUCCESS, WRITE_ERROR = 0, 0, 11


class Error(Exception):
    """cairo refused something. An object that has failed once goes on failing."""


def _ok(status: int) -> None:
    if status != SUCCESS:
        raise Error(string(lib.cairo_status_to_string(status)).decode())


def _made(surface: Any, *_: Any) -> None:
    _ok(lib.cairo_surface_status(surface))


def _drawn(_: None, context: "Context", *arguments: Any) -> None:
    _ok(context._status())


def _finish(surface: Any) -> None:
    # cairo may have references of its own, so it must be told to let go of the buffer or the file.
    lib.cairo_surface_finish(surface)
    lib.cairo_surface_destroy(surface)


class Surface(po.Handle, free=_finish, retain=lib.cairo_surface_reference):
    """Closing it closes its contexts too."""


class ImageSurface(Surface):
    """Pixels of four bytes each, in cairo's own memory or in a buffer of yours."""

    _create = bind.constructor(lib.cairo_image_surface_create, check=_made)
    _create_in = bind.constructor(lib.cairo_image_surface_create_for_data, bind.kept, check=_made)
    _data = bind.function(lib.cairo_image_surface_get_data)

    def __init__(self, width: int, height: int, buffer: Buffer | None = None) -> None:
        size = 4 * width * height
        if buffer is None:
            self._create(ARGB32, width, height)
        elif len(pixels := writable(buffer)) >= size:
            self._create_in(pixels, ARGB32, width, height, 4 * width)
        else:
            raise ValueError(f"the buffer has {len(pixels)} bytes, but needs {size}")
        self._size = size

    @property
    def pixels(self) -> memoryview:
        """A view, which stays good after the surface is closed or dropped."""
        return bind.view(self, self._data(), self._size)


class PDFSurface(Surface):
    """It writes the end of the file when it is closed, dropped, or still open at exit."""

    # C is not given the file, but keeping it also stops the collector from closing it too soon.
    _create = bind.constructor(
        lambda file, *arguments: lib.cairo_pdf_surface_create_for_stream(*arguments),
        bind.kept,
        bind.kept,
        check=_made,
    )

    def __init__(self, file: BinaryIO, width: float, height: float) -> None:
        @callback("int(size_t, void *, unsigned)")
        @bind.callback(error=WRITE_ERROR)
        def write(_: int, data: Any, size: int) -> int:
            file.write(read(data, size))
            return SUCCESS

        self._create(file, write, 0, width, height)


class Font(
    po.Handle,
    free=lib.cairo_font_face_destroy,
    retain=lib.cairo_font_face_reference,
    threads="shared",
):
    family = property(
        bind.function(lib.cairo_toy_font_face_get_family, returns=lambda s: string(s).decode())
    )


_font = bind.function(
    lib.cairo_toy_font_face_create,
    returns=bind.new(Font),
    check=lambda font, *_: _ok(lib.cairo_font_face_status(font)),
)


def font(family: str) -> Font:
    """cairo caches its fonts, so the same name gives the same Font."""
    return _font(family.encode(), 0, 0)


class Context(po.Handle, free=lib.cairo_destroy):
    __init__ = bind.constructor(
        lib.cairo_create, Surface, check=lambda context, _: _ok(lib.cairo_status(context))
    )
    _status = bind.function(lib.cairo_status)
    _show_text = bind.function(lib.cairo_show_text, check=_drawn)
    target = property(bind.function(lib.cairo_get_target, returns=bind.retained(Surface)))
    font = property(
        bind.function(lib.cairo_get_font_face, returns=bind.retained(Font)),
        bind.function(lib.cairo_set_font_face, Self, Font, check=_drawn),
    )
    set_source_rgb = bind.function(lib.cairo_set_source_rgb, check=_drawn)
    set_source_surface = bind.function(
        lib.cairo_set_source_surface, Self, bind.kept(Surface, slot="source"), check=_drawn
    )
    move_to = bind.function(lib.cairo_move_to, check=_drawn)
    rectangle = bind.function(lib.cairo_rectangle, check=_drawn)
    fill = bind.function(lib.cairo_fill, check=_drawn)
    paint = bind.function(lib.cairo_paint, check=_drawn)
    show_page = bind.function(lib.cairo_show_page, check=_drawn)

    def show_text(self, text: str) -> None:
        self._show_text(text.encode())
