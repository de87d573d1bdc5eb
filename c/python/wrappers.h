/* Floor 2: an object's one wrapper, its class, and where it was made. */
#ifndef POBJ_WRAPPERS_H
#define POBJ_WRAPPERS_H

#include "interpreter.h"

/* ---- classes.c ---- */

extern PyTypeObject NativeType_Type;
int classes_setup(void);
/* Ties a class to a type, both ways. 0, or -1 with an exception. */
int tie(PyTypeObject *cls, pobj_type *type);
/* The native type that cls creates. */
const pobj_type *native_type_of_class(PyTypeObject *cls);
/* Borrowed for the life of the process. NULL with an exception. May import a module. */
PyTypeObject *class_of_native_type(const pobj_type *type);

/* ---- sites.c ---- */

extern PyMethodDef site_functions[];
/* The object has its first wrapper. If it was made on a detached thread, this line is its site. */
void site_note_wrapped(pobj_object *object);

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
/* What Object.__new__ gives. */
PyObject *wrapper_create(PyTypeObject *cls);
/* type.__call__, for a class whose tp_vectorcall finds that its shortcut does not apply. */
PyObject *call_as_usual(PyObject *cls, PyObject *const *args, Py_ssize_t count, PyObject *names);
int wrapper_clear(PyObject *self);
int wrapper_traverse(PyObject *self, visitproc visit, void *arg);

/* Whether this is any kind of wrapper, the private ones too. */
static inline bool has_native(PyObject *value)
{
    return is_wrapper(value) || Py_TYPE(value)->tp_traverse == wrapper_traverse;
}

#endif
