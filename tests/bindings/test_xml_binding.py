"""The libxml2 example."""

import gc
import weakref

import pytest

from pyobjpreserve.testing import race

TEXT = "<shelf><book>Émile</book><book>Walden</book></shelf>"


@pytest.fixture(scope="module")
def xml(example):
    return example("xmltree")


def test_an_element_has_one_wrapper_which_keeps_its_attributes_and_its_document(xml):
    book = xml.Document(TEXT).root.children[0]
    book.parent.children[1].note = "kept"
    gc.collect()
    assert book.parent.children[0] is book and book.parent.parent is None
    assert [(each.text, vars(each)) for each in book.parent.children] == [
        ("Émile", {}),
        ("Walden", {"note": "kept"}),
    ]


def test_elements_move_and_mistakes_are_refused(xml):
    document = xml.Document(TEXT)
    first, second = document.root.children
    first.remove()
    first.append(note := document.new_element("note", "a & b"))
    assert (first.parent, note.parent, document.root.children) == (None, first, [second])
    second.append(first)
    assert document.root.text == "WaldenÉmilea & b"
    with pytest.raises(ValueError, match="inside itself"):
        note.append(second)
    with pytest.raises(ValueError, match="another document"):
        note.append(xml.Document(TEXT).root)
    with pytest.raises(ValueError, match="not well-formed"):
        xml.Document("<open>")
    document.close()
    with pytest.raises(ValueError, match="Element is closed"):
        _ = note.name


@pytest.mark.thread_unsafe(reason="replaces the classes' free")
def test_xmlfreenode_runs_before_xmlfreedoc(xml, monkeypatch):
    order = []
    for cls in (xml.Document, xml.Attic):
        free = cls.__handle__.free

        def logged(pointer, name=cls.__name__, free=free):
            order.append(name)
            free(pointer)

        monkeypatch.setattr(cls, "__handle__", cls.__handle__._replace(free=logged))
    ref = weakref.ref(xml.Document(TEXT).new_element("loose"))
    gc.collect()
    assert (ref(), order) == (None, ["Attic", "Document"])

    order.clear()
    document = xml.Document(TEXT)
    with document.new_element("loose").borrow():
        document.close()
        assert order == []
    assert order == ["Attic", "Document"]


def test_threads_that_walk_at_once_get_the_same_wrappers(xml):
    root = xml.Document(f"<a>{'<b/>' * 500}</a>").root
    first, second = race(lambda: root.children, lambda: root.children)
    assert len(first) == 500 and first == second
