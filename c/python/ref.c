/* Ref, Lease and WeakRef: one native reference each, held from Python.
 *
 * A Ref is itself the wrapper of an uncounted native object with one field, so that the collector
 * sees cycles through it as through any other edge.
 *
 * Threads that share a Ref race only on that field. A WeakRef never changes. */
#include "runtime.h"

typedef struct {
    pobj_object head;
    pobj_field target;
} holder;

static const pobj_slot holder_fields[] = {POBJ_EDGE(holder, target, POBJ_HIDDEN)};

static pobj_type holder_type = {
    .name = "pyobjpreserve.Ref",
    .size = sizeof(holder),
    .options = POBJ_UNCOUNTED | POBJ_FINAL,
    .flags = POBJ_LINKED,
    .fields = holder_fields,
    .field_count = 1,
};

static pobj_object *parse_target(PyObject *args, PyObject *kwargs, const char *format)
{
    static char *keywords[] = {"obj", NULL};
    PyObject *value;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, format, keywords, &value))
        return NULL;
    return native_checked(value, strchr(format, ':') + 1);
}

static PyObject *hold(PyTypeObject *cls, pobj_object *target)
{
    holder *self = (holder *)pobj_allocate(&holder_type, 0);
    if (!self)
        return PyErr_NoMemory();
    self->target = pobj_edge_new(target, POBJ_STRONG_EDGE);
    return wrap_newborn_as(cls, &self->head);
}

static PyObject *ref_new(PyTypeObject *cls, PyObject *args, PyObject *kwargs)
{
    pobj_object *target = parse_target(args, kwargs, "O:Ref");
    return target ? hold(cls, target) : NULL;
}

static PyObject *ref_get(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    return read_field(native_of(self), &((holder *)native_of(self))->target);
}

static PyObject *ref_reset(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    pobj_field_store(native_of(self), &((holder *)native_of(self))->target, NULL);
    Py_RETURN_NONE;
}

static PyMethodDef ref_methods[] = {
    {"get", ref_get, METH_NOARGS, "get($self, /)\n--\n\nThe object, or None after reset()."},
    {"reset", ref_reset, METH_NOARGS, "reset($self, /)\n--\n\nDrop the reference."},
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {0},
};

PyTypeObject Ref_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve.Ref",
    .tp_doc = "Ref(obj)\n--\n\nOne native strong reference.",
    .tp_basicsize = sizeof(Wrapper),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = ref_new,
    .tp_methods = ref_methods,
    .tp_traverse = wrapper_traverse,
    .tp_dealloc = wrapper_dealloc,
};

/* A Lease is the destructor of a cdata that owns a reference. Calling it drops the reference, with
 * no Python code in which a Ctrl-C could be lost. If it is never called, the reference stays. */
typedef struct {
    Wrapper wrapper;
    vectorcallfunc call;
    bool ended;
} Lease;

void lease_end(PyObject *lease) { ((Lease *)lease)->ended = true; }

static PyObject *lease_call(PyObject *self, PyObject *const *Py_UNUSED(args),
                            size_t Py_UNUSED(count), PyObject *Py_UNUSED(names))
{
    /* Dropping the edge in the finalizer of garbage would keep its target for one more collection.
     * So leave that to this object's own end, which follows at once unless it is garbage too. */
    lease_end(self);
    Py_RETURN_NONE;
}

/* It is here so that CPython notes that the finalizers have run. The cdata's has then called it. */
static void lease_finalize(PyObject *Py_UNUSED(self)) {}

/* The reference is the program's as soon as the cdata lets go without a call. But a collection may
 * hold the lease beyond that: as garbage or, with the GIL, in the mirror. */
bool is_abandoned_lease(PyObject *self)
{
    if (!Py_IS_TYPE(self, &Lease_Type) || ((Lease *)self)->ended)
        return false;
    return PyObject_GC_IsFinalized(self) || (HOLDS_WRAPPERS && Py_REFCNT(self) == 1);
}

static void lease_dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    if (!((Lease *)self)->ended)
        pobj_field_exchange(native_of(self), &((holder *)native_of(self))->target, NULL);
    wrapper_dealloc(self);
}

PyObject *lease_new(pobj_object *target)
{
    PyObject *lease = hold(&Lease_Type, target);
    if (lease)
        ((Lease *)lease)->call = lease_call;
    return lease;
}

PyTypeObject Lease_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve._runtime.Lease",
    .tp_basicsize = sizeof(Lease),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Lease, call),
    .tp_traverse = wrapper_traverse,
    .tp_finalize = lease_finalize,
    .tp_dealloc = lease_dealloc,
};

typedef struct {
    PyObject_HEAD
    pobj_object *target;
} WeakRef;

static PyObject *weakref_new(PyTypeObject *cls, PyObject *args, PyObject *kwargs)
{
    pobj_object *target = parse_target(args, kwargs, "O:WeakRef");
    WeakRef *self = target ? PyObject_New(WeakRef, cls) : NULL;
    if (self)
        pobj_weak_retain(self->target = target);
    return (PyObject *)self;
}

static PyObject *weakref_lock(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    return wrap_owned(pobj_upgrade(((WeakRef *)self)->target));
}

static void weakref_dealloc(PyObject *self)
{
    pobj_weak_release(((WeakRef *)self)->target);
    PyObject_Free(self);
}

static PyMethodDef weakref_methods[] = {
    {"lock", weakref_lock, METH_NOARGS, "lock($self, /)\n--\n\nThe object, or None if it is gone."},
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {0},
};

PyTypeObject WeakRef_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve.WeakRef",
    .tp_doc = "WeakRef(obj)\n--\n\nOne native weak reference.",
    .tp_basicsize = sizeof(WeakRef),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = weakref_new,
    .tp_methods = weakref_methods,
    .tp_dealloc = weakref_dealloc,
};
