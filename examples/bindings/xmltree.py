"""libxml2: pointers that are borrowed from a parent, with one wrapper for each.

An element keeps its Python attributes for as long as its document lives, and any element keeps the
whole document alive. libxml2 has no locks of its own, so each document has one.
"""

import contextlib
import ctypes.util
import threading
from collections.abc import Iterator
from typing import Any

import cffi

import pyobjpreserve as po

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


class Attic(po.Handle, free=lib.xmlFreeNode):
    """The parent of a document's loose elements. xmlFreeNode reads the document, its owner."""


class Document(po.Handle, free=lib.xmlFreeDoc):
    attic = po.Field()
    elements = po.Field()  # the wrappers made so far, so that they keep their attributes

    def __init__(self, text: str) -> None:
        data = text.encode()
        pointer = lib.xmlReadMemory(data, len(data), ffi.NULL, b"UTF-8", QUIET_AND_OFFLINE)
        if not pointer:
            raise ValueError("the text is not well-formed XML")
        super().__init__(pointer)
        self.lock, self.elements = threading.RLock(), po.RefSet()
        self.attic = Attic(lib.xmlNewDocRawNode(pointer, ffi.NULL, b"attic", ffi.NULL), owner=self)
        self.root = self.wrap(lib.xmlDocGetRootElement(pointer))

    def wrap(self, node: Any) -> "Element":
        self.elements.add(element := Element.of(node, owner=self.attic))
        return element

    def new_element(self, name: str, text: str = "") -> "Element":
        with self.lock, self.borrow() as document, self.attic.borrow() as attic:
            node = lib.xmlNewDocRawNode(document, ffi.NULL, name.encode(), text.encode())
            return self.wrap(lib.xmlAddChild(attic, node))


class Element(po.Handle):
    """It has no free: the document or its attic frees the node."""

    @property
    def document(self) -> Document:
        return self.owner.owner

    @contextlib.contextmanager
    def locked(self) -> Iterator[Any]:
        with self.document.lock, self.borrow() as node:
            yield node

    @property
    def name(self) -> str:
        with self.locked() as node:
            return ffi.string(node.name).decode()

    @property
    def text(self) -> str:
        with self.locked() as node, ffi.gc(lib.xmlNodeGetContent(node), lib.xmlFree) as content:
            return ffi.string(content).decode()

    @property
    def parent(self) -> "Element | None":
        with self.locked() as node:
            is_top = node.parent.type != ELEMENT or Attic.find(node.parent)
            return None if is_top else self.document.wrap(node.parent)

    @property
    def children(self) -> "list[Element]":
        with self.locked() as node:
            found, child = [], lib.xmlFirstElementChild(node)
            while child:
                found.append(self.document.wrap(child))
                child = lib.xmlNextElementSibling(child)
            return found

    def append(self, child: "Element") -> None:
        """Move an element of the same document to the end of this one."""
        if child.document is not self.document:
            raise ValueError("the element belongs to another document")
        with self.locked() as node, child.borrow() as moved:
            above = node
            while above and above != moved:
                above = above.parent
            if above:
                raise ValueError("an element cannot go inside itself")
            lib.xmlUnlinkNode(moved)
            lib.xmlAddChild(node, moved)

    def remove(self) -> None:
        """Take it out of its parent. It stays usable, and can be appended again."""
        with self.locked() as node, self.owner.borrow() as attic:
            lib.xmlUnlinkNode(node)
            lib.xmlAddChild(attic, node)
