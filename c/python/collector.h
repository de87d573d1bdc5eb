/* Floor 3: weak upgrades, and showing native edges to CPython's cycle collector. */
#ifndef POBJ_COLLECTOR_H
#define POBJ_COLLECTOR_H

#include "wrappers.h"

/* ---- upgrade.c ---- */

#define REVIVED_GARBAGE_KEEPS_WEAKREFS (PY_VERSION_HEX >= 0x030F0000)

int verdicts_setup(void);
/* A weakref that the collector clears as soon as it finds the face to be garbage. */
PyObject *verdict_weakref(PyObject *face);
/* Whether the object has such a weakref, and it has been cleared. Not under the object's lock. */
bool weakref_has_died(pobj_object *object);
/* At the start and at the end of a collection. */
void verdicts_open(void);
void verdicts_close(void);

/* ---- mirror.c ---- */

/* A wrapper that dies takes its report along, and its targets then survive this collection. Only
 * with the GIL can a finalizer do that to garbage, so only there does the mirror hold
 * wrappers, at little cost. */
#ifdef Py_GIL_DISABLED
#define HOLDS_WRAPPERS false
#else
#define HOLDS_WRAPPERS true
#endif

int mirror_setup(void);
/* Takes the snapshot. It starts from the wrappers among a list of objects or, for NULL, from the
 * registry: from all of it, or only from what is new since the last time. */
void mirror_begin(bool young_only, PyObject *objects);
/* Ends the snapshot, if there is one, and frees its garbage. Returns how much that was. */
size_t mirror_end(void);
/* The count word without the mirror's own reference. */
uint64_t mirror_free_word(pobj_object *object);

/* ---- collection.c ---- */

/* The thread whose collection may be holding objects that have been dropped, or zero. */
extern _Atomic uint64_t mirroring_thread;
extern PyMethodDef collection_callback; /* for gc.callbacks */
int collection_setup(void);

/* ---- shutdown.c ---- */

int shutdown_setup(void);
/* A mirrored collection while the interpreter is finalizing. */
void collect_at_exit(void);

#endif
