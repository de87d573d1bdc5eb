/* Every way in which a floor of pyobjpreserve._runtime calls one above it.
 *
 * The core calls this folder through the pobj_host_ functions, pobj_tracker and pobj_watcher, which
 * core.h declares. c/handles has two hooks of its own, in lifetime.h: watch_callback and
 * dealloc_of_handles. */
#ifndef POBJ_HOOKS_H
#define POBJ_HOOKS_H

#include <Python.h>
#include <stdbool.h>

/* From wrapper.c up to mirror.c: the mirror's parts of a wrapper's tp_traverse and tp_clear. */
int mirror_traverse(PyObject *face, visitproc visit, void *arg);
int mirror_clear(PyObject *face);

/* From wrapper.c up to ref.c: whether a wrapper has given its edge away, and so must not report it.
 */
bool is_abandoned_lease(PyObject *wrapper);

/* From cycles.c up to mirror.c there is snapshot.let_go, in mirror.h. */

/* From collection.c up to c/handles. Both run on the collecting thread while the mirror stands: the
 * first before CPython looks for garbage, and the second once it has finished. */
extern void (*collection_began)(void), (*collection_is_ending)(void);

#endif
