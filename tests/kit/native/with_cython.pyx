# cython: language_level=3, freethreading_compatible=True
from pobj cimport *

pobj_import()


def listed(item):
    """A RefList that holds the item, filled while detached."""
    cdef pobj_object *native = pobj_unwrap(item)
    cdef pobj_object *items
    with nogil:
        items = pobj_list_new()
        if pobj_list_append(items, native) == POBJ_OK:
            pobj_release(native)
    try:
        return pobj_wrap(items)
    finally:
        pobj_release(items)
