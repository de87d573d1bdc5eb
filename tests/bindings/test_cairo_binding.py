"""The cairo example."""

import gc
import io
import threading

import pytest

from pyobjpreserve.testing import race

RED, BLUE = 0xFFFF0000, 0xFF0000FF


@pytest.fixture(scope="module")
def cairo(example):
    return example("cairo")


def painted(cairo, surface, *colour):
    context = cairo.Context(surface)
    context.set_source_rgb(*colour)
    context.paint()
    return context


def test_a_view_of_the_pixels_outlasts_the_surface(cairo):
    context = painted(cairo, cairo.ImageSurface(3, 1), 1, 0, 0)
    context.set_source_rgb(0, 0, 1)
    context.rectangle(1, 0, 1, 1)
    context.fill()
    pixels = context.target.pixels.cast("I")
    context.target.close()
    assert context.closed and list(pixels) == [RED, BLUE, RED]


def test_a_buffer_is_kept_for_as_long_as_cairo_can_read_it(cairo):
    buffer, context = bytearray(8), cairo.Context(cairo.ImageSurface(2, 1))
    with cairo.ImageSurface(2, 1, buffer) as source:
        painted(cairo, source, 0, 0, 1)
        context.set_source_surface(source, 0, 0)
    with pytest.raises(BufferError):
        buffer.clear()
    context.paint()
    assert list(context.target.pixels.cast("I")) == [BLUE, BLUE]
    context.set_source_surface(cairo.ImageSurface(1, 1), 0, 0)
    buffer.clear()


@pytest.mark.thread_unsafe(reason="closes a font that all threads would share")
def test_a_font_has_one_handle_and_cairo_keeps_its_own_reference(cairo):
    context = cairo.Context(cairo.ImageSurface(40, 20))
    context.font = font = cairo.font("serif")
    assert context.font is font is cairo.font("serif")
    font.close()
    context.move_to(0, 15)
    context.show_text("text")
    assert context.font.family == "serif" and any(context.target.pixels)


def test_errors_name_their_cause(cairo):
    with pytest.raises(cairo.Error, match="invalid value"):
        cairo.ImageSurface(-1, 1)
    with pytest.raises(ValueError, match="has 3 bytes, but needs 4"):
        cairo.ImageSurface(1, 1, bytearray(3))
    with pytest.raises(TypeError, match="must be Surface, not Font"):
        cairo.Context(cairo.font("sans"))


def test_threads_that_get_the_same_static_object_in_error_each_hear_the_cause(cairo):
    def fail():
        for _ in range(2000):
            with pytest.raises(cairo.Error, match="invalid value"):
                cairo.ImageSurface(-1, 1)

    race(fail, fail)


def test_a_pdf_is_whole_after_a_close_or_a_drop(cairo):
    closed, dropped = io.BytesIO(), io.BytesIO()
    with cairo.PDFSurface(closed, 10, 10) as surface:
        context = painted(cairo, surface, 1, 0, 0)
        context.show_page()
    painted(cairo, cairo.PDFSurface(dropped, 10, 10), 1, 0, 0)
    assert closed.getvalue().endswith(b"%%EOF\n") and dropped.getvalue().endswith(b"%%EOF\n")


@pytest.mark.thread_unsafe(reason="drives the collector")
def test_in_garbage_a_pdf_is_written_before_its_file_is_closed(cairo):
    saved = []

    class File(io.BytesIO):
        def close(self):
            saved.append(self.getvalue())
            super().close()

    surface = cairo.PDFSurface(File(), 10, 10)
    surface.context = painted(cairo, surface, 1, 0, 0)
    del surface
    gc.collect()
    gc.collect()
    assert [each[-6:] for each in saved] == [b"%%EOF\n"]


def test_a_write_that_fails_inside_free_comes_out_of_close(cairo):
    surface = cairo.PDFSurface(file := io.BytesIO(), 10, 10)
    file.close()
    with pytest.raises(ValueError, match="closed file"):
        surface.close()
    assert surface.closed


def test_a_call_waits_while_cairo_writes_for_another_context(cairo):
    writing, filled, overlaps = threading.Event(), threading.Event(), []

    class File:
        def write(self, data):
            if not writing.is_set():
                writing.set()
                overlaps.append(filled.wait(0.2))

    with cairo.PDFSurface(File(), 10, 10) as surface:
        first, second = cairo.Context(surface), cairo.Context(surface)
        race(first.show_page, lambda: (writing.wait(60), second.fill(), filled.set()))
    assert overlaps == [False]


def test_threads_share_a_context(cairo):
    context = cairo.Context(cairo.ImageSurface(64, 1))
    context.set_source_rgb(1, 0, 0)

    def draw(start):
        for x in list(range(start, 64, 2)) * 50:
            context.rectangle(x, 0, 1, 1)
            context.fill()

    race(lambda: draw(0), lambda: draw(1))
    assert list(context.target.pixels.cast("I")) == [RED] * 64
