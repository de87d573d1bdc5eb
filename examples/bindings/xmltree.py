"""libxml2: pointers that are borrowed from a parent, with one wrapper for each.

An element keeps its Python attributes for as long as its document lives, and any element keeps the
whole document alive. libxml2 has no locks, and needs none: a document and its elements have one.
"""

import ctypes.util
from collections.abc import Callable
from typing import Any, Self

import cffi

import pyobjpreserve as po
from pyobjpreserve import bind

ffi = cffi.FFI()
ffi.cdef("""
    typedef struct node { /* how an xmlNode begins */
        void *private; int type; const char *name; struct node *children, *last, *parent;
    } node;
    extern void (*xmlFree)(void *);
    void xmlInitParser(void);
    void *xmlReadMemory(const char *text, int size, const char *url, const char *code, int options);
    void xmlFreeDoc(void *document);
    node *xmlDocGetRootElement(void *document);
    node *xmlNewDocRawNode(void *document, void *space, const char *name, const char *text);
    void xmlFreeNode(node *);
    node *xmlFirstElementChild(node *);
    node *xmlNextElementSibling(node *);
    char *xmlNodeGetContent(node *);
    void xmlUnlinkNode(node *);
    node *xmlAddChild(node *parent, node *child);
""")
lib = ffi.dlopen(ctypes.util.find_library("xml2") or "xml2")
lib.xmlInitParser()
ELEMENT, QUIET_AND_OFFLINE = 1, 32 | 64 | 2048


def _parsed(document: Any, *_: Any) -> None:
    if not document:
        raise ValueError("the text is not well-formed XML")


class Document(po.Handle, free=lib.xmlFreeDoc):
    _parse = bind.constructor(lib.xmlReadMemory, check=_parsed)
    _root = bind.function(lib.xmlDocGetRootElement)

    def __init__(self, text: str) -> None:
        self._parse(data := text.encode(), len(data), None, b"UTF-8", QUIET_AND_OFFLINE)
        self.attic = Attic(self, None, b"attic", None)
        self.elements: set[Element] = set()  # the wrappers so far, so that they keep attributes
        self.root = self.wrap(self._root())

    def wrap(self, node: Any) -> "Element":
        self.elements.add(element := Element.of(node, owner=self.attic))
        return element

    def new_element(self, name: str, text: str = "") -> "Element":
        self.elements.add(element := self.attic.new_element(name.encode(), text.encode()))
        return element


class String(po.Handle, free=lib.xmlFree):
    decode = bind.function(lambda letters: ffi.string(letters).decode())


# Declared, these get pointers in place of handles, and run under the document's lock.


def _new_node(document: Any, parent: Any, name: bytes, text: bytes) -> Any:
    return lib.xmlAddChild(parent, lib.xmlNewDocRawNode(document, ffi.NULL, name, text))


def _move(parent: Any, node: Any) -> None:
    above = parent
    while above and above != node:
        above = above.parent
    if above:
        raise ValueError("an element cannot go inside itself")
    lib.xmlUnlinkNode(node)
    lib.xmlAddChild(parent, node)


def _parent(node: Any, attic: Any, wrap: Callable[[Any], "Element"]) -> "Element | None":
    return wrap(node.parent) if node.parent.type == ELEMENT and node.parent != attic else None


def _children(node: Any, wrap: Callable[[Any], "Element"]) -> "list[Element]":
    found, child = [], lib.xmlFirstElementChild(node)
    while child:
        found.append(wrap(child))
        child = lib.xmlNextElementSibling(child)
    return found


class Attic(po.Handle, free=lib.xmlFreeNode):
    """The parent of a document's loose elements. xmlFreeNode reads the document, its owner."""

    __init__ = bind.constructor(lib.xmlNewDocRawNode, Document)
    new_element = bind.function(
        _new_node, bind.above(Document), Self, returns=bind.part(lambda _: Element)
    )


class Element(po.Handle):
    """It has no free: the document or its attic frees the node."""

    name = property(bind.function(lambda node: ffi.string(node.name).decode()))
    _content = bind.function(lib.xmlNodeGetContent, returns=bind.new(String, owner=None))
    _parent = bind.function(_parent, Self, bind.above(Attic))
    _children = bind.function(_children)
    _append = bind.function(_move, Self, Self)
    # An element that is taken out of its parent stays usable, and can be appended again.
    remove = bind.function(_move, bind.above(Attic), Self)

    @property
    def document(self) -> Document:
        return self.owner.owner

    @property
    def text(self) -> str:
        return self._content().decode()

    @property
    def parent(self) -> "Element | None":
        return self._parent(self.document.wrap)

    @property
    def children(self) -> "list[Element]":
        return self._children(self.document.wrap)

    def append(self, child: "Element") -> None:
        """Move an element of the same document to the end of this one."""
        if child.document is not self.document:
            raise ValueError("the element belongs to another document")
        self._append(child)
