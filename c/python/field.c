/* The Field and WeakField descriptors: attributes whose values are native edges.
 *
 * A field that C declares lies at an offset in the struct. One that Python declares has a key, in
 * the owner's keyed table. Any threads may read and store at once, each in one step under the
 * owner's lock. */
#include "runtime.h"

typedef struct {
    PyObject_HEAD
    int flags;             /* as in POBJ_EDGE */
    uint64_t key;          /* in the owner's keyed table, if declared in Python */
    const pobj_type *type; /* else the native type that declares it, */
    size_t offset;         /* and where */
    _Atomic(PyObject *) name;
} Field;

static PyObject *field_new(PyTypeObject *cls, PyObject *args, PyObject *kwargs)
{
    static _Atomic uint64_t keys;
    if (args && (PyTuple_GET_SIZE(args) || (kwargs && PyDict_GET_SIZE(kwargs))))
        return PyErr_Format(PyExc_TypeError, "%s() takes no arguments", cls->tp_name);
    Field *field = (Field *)PyType_GenericAlloc(cls, 0);
    if (!field)
        return NULL;
    field->flags = cls == &WeakField_Type ? POBJ_WEAK_EDGE : POBJ_STRONG_EDGE;
    field->key = atomic_fetch_add(&keys, 1) + 1;
#if PY_VERSION_HEX >= 0x030E0000
    /* Or every thread that uses the attribute would write to this one count. */
    PyUnstable_Object_EnableDeferredRefcount((PyObject *)field);
#endif
    return (PyObject *)field;
}

PyObject *declared_field_descriptor(const pobj_type *type, const pobj_slot *spec)
{
    Field *field = (Field *)field_new(spec->flags & POBJ_WEAK_EDGE ? &WeakField_Type : &Field_Type,
                                      NULL, NULL);
    if (!field)
        return NULL;
    field->type = type;
    field->offset = spec->offset;
    field->flags = spec->flags;
    atomic_store(&field->name, PyUnicode_FromString(spec->name));
    if (!atomic_load(&field->name))
        Py_CLEAR(field);
    return (PyObject *)field;
}

static pobj_object *owner_of(Field *field, PyObject *instance)
{
    const char *what = "a class with a Field or WeakField";
    return field->type ? native_typed(instance, field->type, what) : native_checked(instance, what);
}

static POBJ_HOT PyObject *field_get(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(cls))
{
    Field *field = (Field *)self;
    if (!instance)
        return Py_NewRef(self);
    pobj_object *owner = owner_of(field, instance);
    if (!owner)
        return NULL;
    if (field->type) {
        PyObject *value = read_field(owner, (pobj_field *)((char *)owner + field->offset));
        return field->flags & POBJ_BOXED ? unbox(value) : value;
    }
    pobj_field copy = {0};
    pobj_lock_take(&owner->lock);
    PyObject *value = peek_field(pobj_keyed_find(owner, field->key), &copy);
    pobj_lock_drop(&owner->lock);
    return value ? value : wrap_edge(copy);
}

int refuse_store(PyObject *instance, const char *name)
{
    PyErr_Format(PyExc_AttributeError, "%s.%s is read-only: only C code stores to it",
                 Py_TYPE(instance)->tp_name, name);
    return -1;
}

static POBJ_APART int store_boxed(Field *field, pobj_object *owner, PyObject *value)
{
    pobj_object *box = pobj_box_new(value);
    if (!box)
        return -1;
    pobj_field_store(owner, (pobj_field *)((char *)owner + field->offset), box);
    pobj_release(box);
    return 0;
}

static POBJ_HOT int field_set(PyObject *self, PyObject *instance, PyObject *value)
{
    Field *field = (Field *)self;
    pobj_object *owner = owner_of(field, instance), *target = NULL;
    if (!owner)
        return -1;
    if (field->flags & POBJ_READONLY) {
        const char *name = PyUnicode_AsUTF8(atomic_load(&field->name));
        return name ? refuse_store(instance, name) : -1;
    }
    if (value && value != Py_None) {
        if ((field->flags & POBJ_BOXED) && value != self)
            return store_boxed(field, owner, value);
        if (is_wrapper(value)) {
            target = native_of(value);
        } else if (value != self) { /* which a dataclass takes for the default, and means None */
            PyErr_Format(PyExc_TypeError, "%s.%V holds a pyobjpreserve.Object or None, not %s",
                         Py_TYPE(instance)->tp_name, atomic_load(&field->name), "<field>",
                         Py_TYPE(value)->tp_name);
            return -1;
        }
    }
    if (field->type) {
        pobj_field_store(owner, (pobj_field *)((char *)owner + field->offset), target);
    } else if ((!field->flags && !pobj_note_edge(owner, target)) ||
               pobj_keyed_store(owner, field->key, target, field->flags) != POBJ_OK) {
        PyErr_NoMemory();
        return -1;
    }
    return 0;
}

static PyObject *field_set_name(PyObject *self, PyObject *args)
{
    PyObject *owner, *given, *unnamed = NULL;
    if (!PyArg_ParseTuple(args, "OU:__set_name__", &owner, &given))
        return NULL;
    PyObject *name = PyUnicode_FromObject(given); /* exactly a str, so it can be in no cycle */
    if (!name)
        return NULL;
    if (!atomic_compare_exchange_strong(&((Field *)self)->name, &unnamed, name))
        Py_DECREF(name);
    Py_RETURN_NONE;
}

/* For a class that is pickled by value. A copy is a new declaration of the same name. */
static PyObject *field_reduce(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    PyObject *name = atomic_load(&((Field *)self)->name);
    if (((Field *)self)->type)
        return PyErr_Format(PyExc_TypeError,
                            "cannot pickle %R, which C code declares: put its class in a module "
                            "that can be imported",
                            self);
    return Py_BuildValue("O()O", Py_TYPE(self), name ? name : Py_None);
}

static PyObject *field_set_state(PyObject *self, PyObject *name)
{
    return PyObject_CallMethod(self, "__set_name__", "OO", Py_None, name);
}

static PyObject *field_repr(PyObject *self)
{
    return PyUnicode_FromFormat("<%s %V>", Py_TYPE(self)->tp_name,
                                atomic_load(&((Field *)self)->name), "(unnamed)");
}

/* Fields are collected objects only because deferred counting needs that. */
static int field_traverse(PyObject *Py_UNUSED(self), visitproc Py_UNUSED(visit),
                          void *Py_UNUSED(arg))
{
    return 0;
}

static void field_dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(atomic_load(&((Field *)self)->name));
    PyObject_GC_Del(self);
}

static PyMethodDef field_methods[] = {
    {"__set_name__", field_set_name, METH_VARARGS, NULL},
    {"__reduce__", field_reduce, METH_NOARGS, NULL},
    {"__setstate__", field_set_state, METH_O, NULL},
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {0},
};

static PyMemberDef field_members[] = {
    {"_key", Py_T_ULONGLONG, offsetof(Field, key), Py_READONLY, NULL},
    {0},
};

#define FIELD_TYPE(name, doc)                                                                      \
    {PyVarObject_HEAD_INIT(NULL, 0).tp_name = name,                                                \
     .tp_doc = doc,                                                                                \
     .tp_basicsize = sizeof(Field),                                                                \
     .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,                                          \
     .tp_new = field_new,                                                                          \
     .tp_descr_get = field_get,                                                                    \
     .tp_descr_set = field_set,                                                                    \
     .tp_repr = field_repr,                                                                        \
     .tp_methods = field_methods,                                                                  \
     .tp_members = field_members,                                                                  \
     .tp_traverse = field_traverse,                                                                \
     .tp_dealloc = field_dealloc}

PyTypeObject Field_Type = FIELD_TYPE(
    "pyobjpreserve.Field", "An attribute of an Object that is a native strong edge.\n\n"
                           "It holds an Object or None, and each read and each write is atomic.\n\n"
                           ">>> import pyobjpreserve as po\n"
                           ">>> class Node(po.Object):\n"
                           "...     child = po.Field()\n"
                           ">>> root = Node()\n"
                           ">>> root.child = Node()\n"
                           ">>> root.child.note = 'kept'\n"
                           ">>> root.child.note, root.child.child\n"
                           "('kept', None)");
PyTypeObject WeakField_Type = FIELD_TYPE(
    "pyobjpreserve.WeakField", "A native weak edge: it reads None once its target is gone.");
