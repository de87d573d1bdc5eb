/* The private interface of the extension module. Everything here needs an attached thread unless
 * it says otherwise. */
#ifndef POBJ_RUNTIME_H
#define POBJ_RUNTIME_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../tensor/tensor.h"

/* For PyMethodDef entries whose function has another signature than PyCFunction. */
#define AS_METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* ---- setup.c ---- */

/* A new reference, or NULL with an exception. */
PyObject *import_attribute(const char *module, const char *name);
int add_to_module(PyObject *module, PyTypeObject **types, size_t type_count, PyMethodDef **groups,
                  size_t group_count);

/* ---- wrapper.c ---- */

/* How every wrapper begins. */
typedef struct {
    PyObject_HEAD
    pobj_object *native; /* owns the wrapper's strong reference; never NULL */
} pobj_wrapper;

static inline pobj_object *pobj_native_of(PyObject *wrapper)
{
    return ((pobj_wrapper *)wrapper)->native;
}

/* Cheaper than searching the MRO, and enough: a layout comes down the chain of tp_base. */
static inline bool pobj_has_layout(PyObject *value, PyTypeObject *base)
{
    PyTypeObject *cls = Py_TYPE(value);
    while (cls && cls != base)
        cls = cls->tp_base;
    return cls;
}

/* From 3.14 the interpreter keeps the attributes, inside the wrapper. See wrapper.c. */
#define WRAPPER_HAS_DICT (PY_VERSION_HEX < 0x030E0000)

typedef struct {
    PyObject_HEAD
    pobj_object *native; /* owns the wrapper's strong reference; never NULL */
#if WRAPPER_HAS_DICT
    PyObject *dict;
#endif
} Wrapper;

extern PyTypeObject Wrapper_Type;

_Static_assert(offsetof(Wrapper, native) == offsetof(pobj_wrapper, native), "as the header says");

static inline bool is_wrapper(PyObject *value) { return pobj_has_layout(value, &Wrapper_Type); }

static inline pobj_object *native_of(PyObject *wrapper) { return pobj_native_of(wrapper); }

/* Borrowed from the wrapper. NULL with TypeError if value is not an Object; `what` says who asks.
 */
pobj_object *native_checked(PyObject *value, const char *what);
/* Like native_checked, for a value that must be of a native type or of one derived from it. */
pobj_object *native_typed(PyObject *value, const pobj_type *type, const char *what);
/* A wrapper that the object does not know of yet. */
PyObject *wrapper_allocate(PyTypeObject *cls, pobj_object *object);
/* Publishes an object from pobj_allocate together with its wrapper. Takes it over on failure too.
 */
PyObject *wrap_newborn_as(PyTypeObject *cls, pobj_object *object);
/* The same, with the class of its native type. */
PyObject *wrap_newborn(pobj_object *object);
/* Wraps an owned reference and releases it. None for NULL. */
PyObject *wrap_owned(pobj_object *object);
/* Under the owner's lock. The wrapper of a strong edge's target if that takes no more than an
 * incref, or None if the field is missing or empty; else NULL, and *copy is for wrap_edge. */
PyObject *peek_field(const pobj_field *field, pobj_field *copy);

static inline PyObject *wrap_edge(pobj_field edge) { return wrap_owned(pobj_edge_open(edge)); }

/* The field's value as a Python object. */
PyObject *read_field(pobj_object *owner, pobj_field *field);
/* pobj_registry_scan, for an offer() that calls seize(). */
int seize_all(bool (*offer)(pobj_object *), pobj_object ***seized, size_t *count);
/* Only within seize_all: adds a strong reference unless the object or its wrapper is dying. */
bool seize(pobj_object *object);
/* The end of a tp_dealloc. Takes over baggage, or NULL, and drops it where the stack is shallow. */
void wrapper_free(PyObject *self, PyObject *baggage);
void wrapper_dealloc(PyObject *self);
int wrapper_clear(PyObject *self);
int wrapper_traverse(PyObject *self, visitproc visit, void *arg);

/* ---- classes.c ---- */

extern PyTypeObject NativeType_Type;
extern PyMethodDef class_functions[];
int classes_setup(void);
/* The native type that cls creates. */
const pobj_type *native_type_of_class(PyTypeObject *cls);
/* Borrowed for the life of the process. NULL with an exception. May import a module. */
PyTypeObject *class_of_native_type(const pobj_type *type);

/* ---- field.c, member.c, box.c, containers.c, ref.c ---- */

extern PyTypeObject Field_Type, WeakField_Type, Member_Type, Box_Type, ListBase_Type, SetBase_Type,
    Ref_Type, Lease_Type, WeakRef_Type;
/* A callable that owns a strong reference, which it drops only if it is called or ended. */
PyObject *lease_new(pobj_object *target);
void lease_end(PyObject *lease);
/* The descriptors of what a native type declares. */
PyObject *declared_field_descriptor(const pobj_type *type, const pobj_slot *slot);
PyObject *member_descriptor(const pobj_type *type, const pobj_slot *slot);
/* Consumes a wrapper, and gives what it holds if it is a box. NULL passes through. */
PyObject *unbox(PyObject *wrapper);
/* -1 with the error for a store to a read-only attribute. */
int refuse_store(PyObject *instance, const char *name);

/* Whether this is any kind of wrapper, the private ones too. */
static inline bool has_native(PyObject *value)
{
    return is_wrapper(value) || Py_TYPE(value)->tp_traverse == wrapper_traverse;
}

/* ---- pointers.c, arguments.c ---- */

typedef enum { FORM_INT = 1, FORM_CTYPES = 2, FORM_CFFI = 4 } pointer_form;

extern PyMethodDef pointer_functions[];
/* The address in a cdata, a ctypes pointer, an int or None. Its form, or -1 with an exception. */
int read_pointer(PyObject *value, uintptr_t *address);
/* ffi.gc(cdata, destructor), for what read_pointer has found to be a cdata. */
PyObject *cffi_gc(PyObject *cdata, PyObject *destructor);
/* PyArg_ParseTupleAndKeywords for the arguments of a fast call. 0, or -1 with an exception. */
int parse_fast_call(PyObject *const *args, Py_ssize_t count, PyObject *names, const char *format,
                    char **keywords, ...);

/* ---- refcount.c ---- */

int refcount_setup(void);
bool refcount_merges(void);
/* For a wrapper that was just allocated. */
void refcount_prepare(PyObject *wrapper);
/* Undoes that, for a wrapper that no code has seen and that is about to be freed. */
void refcount_retire(PyObject *wrapper);
/* Whether gc.freeze() has put it aside; false where that does not show. The object may be NULL, or
 * freed since this thread last ran Python code, and the answer then means nothing. */
bool refcount_is_frozen(PyObject *object);
/* Lets whichever thread drops an object last free it, if this thread created it. */
void refcount_unbias(PyObject *object);
/* Keeps an object for the life of the process, where possible with no counting at all. */
void refcount_keep_forever(PyObject *object);
/* Increfs a wrapper unless it is being freed. The caller keeps its memory valid. */
bool refcount_try_incref(PyObject *wrapper);
/* Whether a weakref has been cleared; false for NULL. Safe under a lock. */
bool refcount_weakref_is_dead(PyObject *weakref);
/* Whether the caller's is the only reference. */
bool refcount_is_unique(PyObject *object);

/* ---- gate.c: any thread ---- */

typedef struct {
    bool entered;
    PyGILState_STATE state;
} attachment;

static inline bool is_attached(void) { return PyThreadState_GetUnchecked() != NULL; }

/* False if the thread is detached and the interpreter is exiting. Else call detach() later. */
bool attach(attachment *ticket);
void detach(attachment *ticket);
bool gate_is_open(void);
/* Holds off the interpreter's exit, unless it has begun, until gate_leave(). */
bool gate_enter(void);
void gate_leave(void);
/* Attached. Polls with the thread detached. 1 once done, 0 on timeout, -1 if a signal raised. */
int wait_until(bool (*done)(uint64_t), uint64_t arg, double seconds);
int gate_setup(void);
/* Calls module.owner.method(function), or module.method(function) if owner is NULL. */
int register_callback(const char *module, const char *owner, const char *method,
                      PyMethodDef *function);

/* ---- drain.c ---- */

extern PyMethodDef drain_functions[];
int drain_setup(void);
/* Starts a thread to work beside those that a finalizer blocks. False if there are enough. */
bool drain_add_thread(void);
/* Asks the drain thread for a full collection, or withdraws that. */
void drain_collect_soon(bool wanted);

/* ---- mirror.c ---- */

int mirror_setup(void);
/* Takes the snapshot. It starts from the wrappers among a list of objects or, for NULL, from the
 * registry: from all of it, or only from what is new since the last time. */
void mirror_begin(bool young_only, PyObject *objects);
/* Ends the snapshot, if there is one, and frees its garbage. Returns how much that was. */
size_t mirror_end(void);
/* The mirror's parts of a wrapper's tp_traverse and tp_clear. */
int mirror_traverse(PyObject *face, visitproc visit, void *arg);
int mirror_clear(PyObject *face);
/* The count word without the mirror's own reference. */
uint64_t mirror_free_word(pobj_object *object);

/* ---- collection.c ---- */

extern PyMethodDef collection_callback; /* for gc.callbacks */
int collection_setup(void);
/* Hooks for c/handles. Both run on the collecting thread while the mirror stands: the first before
 * CPython looks for garbage, and the second once it has finished. */
extern void (*collection_began)(void), (*collection_is_ending)(void);

/* ---- pacing.c ---- */

/* The thread of a collection that others should not outrun, or zero. */
extern _Atomic uintptr_t outrun_collector;
/* Sleeps, detached. */
void nap(uint32_t microseconds);
void slow_down(void);

/* Call before making an object. It runs no other code, but may detach for a moment. */
static inline void pace(void)
{
    if (POBJ_UNLIKELY(atomic_load(&pobj_backlog) || atomic_load(&outrun_collector)))
        slow_down();
}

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

/* ---- shutdown.c ---- */

int shutdown_setup(void);
/* A mirrored collection while the interpreter is finalizing. */
void collect_at_exit(void);

/* ---- capsules.c ---- */

int add_capsules(PyObject *module);

/* ---- census.c ---- */

extern PyMethodDef census_functions[];
/* The object has its first wrapper. If it was made on a detached thread, this line is its site. */
void census_note_wrapped(pobj_object *object);

#endif
