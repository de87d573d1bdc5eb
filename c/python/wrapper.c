/* The base of every wrapper, and the way from a native object to its one wrapper.
 *
 * The native object is given up only in the base tp_dealloc, after subtype_dealloc has run __del__,
 * so resurrection, __slots__ and __class__ assignment need no code here.
 *
 * On 3.13 the base has the __dict__, so that a long chain of attributes is freed on the core's
 * bounded path. Later versions bound that themselves, and read attributes several times faster if
 * Object adds the __dict__ as any class would.
 *
 * The base has no weak reference list: Object adds that, so that subtype_dealloc clears weakrefs
 * before slots. On free-threaded builds a weakref that outlived __del__ could otherwise hand the
 * dying wrapper to a slot value's finalizer.
 *
 * Threads may race to make an object's first wrapper. One wins, under the object's lock, and the
 * others free theirs unseen. */
#include "wrappers.h"

pobj_object *native_checked(PyObject *value, const char *what)
{
    POBJ_ASSERT_ATTACHED();
    if (value && is_wrapper(value))
        return native_of(value);
    PyErr_Format(PyExc_TypeError, "%s needs a pyobjpreserve.Object, not %s", what,
                 value ? Py_TYPE(value)->tp_name : "NULL");
    return NULL;
}

pobj_object *native_typed(PyObject *value, const pobj_type *type, const char *what)
{
    POBJ_ASSERT_ATTACHED();
    if (value && is_wrapper(value) && pobj_cast(native_of(value), type))
        return native_of(value);
    PyErr_Format(PyExc_TypeError, "%s needs a native %s, and this %s is not one", what,
                 type ? type->name : "type, not NULL,", value ? Py_TYPE(value)->tp_name : "NULL");
    return NULL;
}

PyObject *wrapper_allocate(PyTypeObject *cls, pobj_object *object)
{
    PyObject *wrapper = PyType_GenericAlloc(cls, 0);
    if (wrapper) {
        ((Wrapper *)wrapper)->native = object;
        refcount_prepare(wrapper);
    }
    return wrapper;
}

PyObject *wrap_newborn_as(PyTypeObject *cls, pobj_object *object)
{
    PyObject *wrapper = cls ? wrapper_allocate(cls, object) : NULL;
    if (wrapper) {
        pobj_publish_wrapped(object, wrapper);
    } else {
        pobj_publish(object);
        pobj_release(object);
    }
    return wrapper;
}

POBJ_HOT PyObject *wrap_newborn(pobj_object *object)
{
    return wrap_newborn_as(class_of_native_type(object->type), object);
}

PyObject *pobj_wrap(pobj_object *object)
{
    POBJ_ASSERT_ATTACHED();
    if (!object) {
        PyErr_SetString(PyExc_ValueError, "pobj_wrap() needs an object, not NULL");
        return NULL;
    }
    uint64_t word = atomic_load(&object->word);
    if (word & POBJ_WRAPPED)
        return Py_NewRef(atomic_load(&object->wrapper));
    if (!POBJ_STRONG(word)) {
        PyErr_SetString(PyExc_ReferenceError, "pobj_wrap() was given a destroyed object");
        return NULL;
    }
    pace();
    PyTypeObject *cls = class_of_native_type(object->type);
    PyObject *fresh = cls ? wrapper_allocate(cls, object) : NULL;
    if (!fresh)
        return NULL;
    POBJ_PAUSE("wrap: allocated");
    PyObject *wrapper = pobj_adopt(object, fresh); /* fresh's first reference is the pin */
    if (wrapper != fresh) {
        /* Another thread won. No code has seen the loser: free it without running __del__. */
        PyObject_GC_UnTrack(fresh);
        refcount_retire(fresh);
        PyObject_GC_Del(fresh);
        Py_DECREF(cls);
    } else {
        site_note_wrapped(object);
    }
    return Py_NewRef(wrapper);
}

pobj_object *pobj_unwrap(PyObject *wrapper)
{
    pobj_object *object = native_checked(wrapper, "pobj_unwrap()");
    pobj_retain(object);
    return object;
}

pobj_object *pobj_borrow_as(PyObject *wrapper, const pobj_type *type)
{
    return native_typed(wrapper, type, "this call");
}

pobj_object *pobj_unwrap_as(PyObject *wrapper, const pobj_type *type)
{
    pobj_object *object = pobj_borrow_as(wrapper, type);
    pobj_retain(object);
    return object;
}

POBJ_APART PyObject *wrap_owned(pobj_object *object)
{
    if (!object)
        Py_RETURN_NONE;
    PyObject *wrapper = pobj_wrap(object);
    pobj_release(object);
    return wrapper;
}

PyObject *peek_field(const pobj_field *field, pobj_field *copy)
{
    pobj_object *target = field ? pobj_target(*field) : NULL;
    if (!target)
        Py_RETURN_NONE;
    /* The edge keeps the pin. */
    if (!pobj_is_weak(*field) && (atomic_load(&target->word) & POBJ_WRAPPED))
        return Py_NewRef(atomic_load(&target->wrapper));
    *copy = pobj_edge_copy(*field);
    return NULL;
}

PyObject *read_field(pobj_object *owner, pobj_field *field)
{
    pobj_field copy = {0};
    pobj_lock_take(&owner->lock);
    PyObject *value = peek_field(field, &copy);
    pobj_lock_drop(&owner->lock);
    return value ? value : wrap_edge(copy);
}

/* The wrappers that this thread's scan has increfed. They are let go once it holds no lock: even a
 * decref that is not the last can detach to wait for a mutex, and then wait for a stopped world. */
static POBJ_THREAD_LOCAL struct borrowed {
    PyObject **wrappers;
    size_t count, capacity;
    bool out_of_memory;
} borrowed;

bool seize(pobj_object *object)
{
    uint64_t word = pobj_try_retain(object);
    if (!pobj_wrapper_only(word))
        return pobj_shareable(word);
    struct borrowed *held = &borrowed;
    if (!pobj_reserve((void **)&held->wrappers, &held->capacity, held->count, 1, sizeof(void *))) {
        held->out_of_memory = true;
        return false;
    }
    pobj_lock_take(&object->lock); /* holds up pobj_disown, so the wrapper's memory stays */
    PyObject *wrapper =
        atomic_load(&object->word) & POBJ_WRAPPED ? atomic_load(&object->wrapper) : NULL;
    bool alive = wrapper && refcount_try_incref(wrapper);
    /* If the collector has condemned the wrapper, only its weakref says so. Our reference is about
     * to let upgrades past that weakref, so they need the mark instead. */
    if (alive && refcount_weakref_is_dead(atomic_load(&object->weakref)))
        atomic_fetch_or(&object->flags, POBJ_CONDEMNED);
    pobj_lock_drop(&object->lock);
    if (alive) {
        pobj_retain(object);
        held->wrappers[held->count++] = wrapper;
    }
    return alive;
}

int seize_all(bool (*offer)(pobj_object *), pobj_object ***seized, size_t *count)
{
    int status = pobj_registry_scan(offer, seized, count);
    struct borrowed held = borrowed;
    borrowed = (struct borrowed){0};
    for (size_t i = 0; i < held.count; i++) {
        POBJ_PAUSE("seize: about to decref");
        Py_DECREF(held.wrappers[i]); /* not the last: it is pinned now */
    }
    free(held.wrappers);
    return held.out_of_memory ? POBJ_ERR_MEMORY : status;
}

POBJ_HOT PyObject *wrapper_create(PyTypeObject *cls)
{
    if (cls->tp_flags & Py_TPFLAGS_IS_ABSTRACT)
        return PyErr_Format(PyExc_TypeError, "Can't instantiate abstract class %s", cls->tp_name);
    pace();
    const pobj_type *type = native_type_of_class(cls);
    if (POBJ_UNLIKELY(type->options & POBJ_MADE_IN_C))
        return PyErr_Format(PyExc_TypeError, "cannot create %s instances: only C code makes a %s",
                            cls->tp_name, type->name);
    pobj_object *object = pobj_construct(type, 0);
    if (object)
        return wrap_newborn_as(cls, object);
    if (!PyErr_Occurred())
        PyErr_Format(PyExc_MemoryError, "could not allocate or initialise a native %s", type->name);
    return NULL;
}

static bool has_no_constructor(PyTypeObject *cls)
{
    return cls->tp_init == PyBaseObject_Type.tp_init && cls->tp_new == Wrapper_Type.tp_new;
}

/* What a class does if it has gained a constructor since it was made, or is given arguments. */
POBJ_APART PyObject *call_as_usual(PyObject *cls, PyObject *const *args, Py_ssize_t count,
                                   PyObject *names)
{
    PyObject *tuple = PyTuple_New(count), *kwargs = tuple && names ? PyDict_New() : NULL;
    bool ok = tuple && (kwargs || !names);
    for (Py_ssize_t i = 0; ok && i < count; i++)
        PyTuple_SET_ITEM(tuple, i, Py_NewRef(args[i]));
    for (Py_ssize_t i = 0; ok && names && i < PyTuple_GET_SIZE(names); i++)
        ok = PyDict_SetItem(kwargs, PyTuple_GET_ITEM(names, i), args[count + i]) == 0;
    PyObject *result = NULL;
    if (ok && !Py_EnterRecursiveCall(" while calling a class")) {
        result = PyType_Type.tp_call(cls, tuple, kwargs);
        Py_LeaveRecursiveCall();
    }
    Py_XDECREF(kwargs);
    Py_XDECREF(tuple);
    return result;
}

/* Calling a class that has no __new__ or __init__ of its own, without type.__call__ in between. */
static PyObject *call_class(PyObject *callable, PyObject *const *args, size_t nargsf,
                            PyObject *names)
{
    PyTypeObject *cls = (PyTypeObject *)callable;
    if (has_no_constructor(cls) && !PyVectorcall_NARGS(nargsf) && !names)
        return wrapper_create(cls);
    return call_as_usual(callable, args, PyVectorcall_NARGS(nargsf), names);
}

/* The interpreter reads tp_vectorcall with no atomics, so it is set before the class is shared. */
static PyObject *init_subclass(PyObject *self, PyObject *args, PyObject *kwargs)
{
    PyTypeObject *cls = (PyTypeObject *)self;
    if (Py_IS_TYPE(cls, &PyType_Type) && has_no_constructor(cls) && !cls->tp_vectorcall)
        cls->tp_vectorcall = call_class;
    PyObject *later = PyObject_CallFunction((PyObject *)&PySuper_Type, "OO", &Wrapper_Type, cls);
    PyObject *method = later ? PyObject_GetAttrString(later, "__init_subclass__") : NULL;
    PyObject *result = method ? PyObject_Call(method, args, kwargs) : NULL;
    Py_XDECREF(method);
    Py_XDECREF(later);
    return result;
}

static PyMethodDef wrapper_methods[] = {
    {"__init_subclass__", AS_METHOD(init_subclass), METH_VARARGS | METH_KEYWORDS | METH_CLASS,
     NULL},
    {0},
};

static PyObject *wrapper_new(PyTypeObject *cls, PyObject *args, PyObject *kwargs)
{
    if (has_no_constructor(cls) && (PyTuple_GET_SIZE(args) || (kwargs && PyDict_GET_SIZE(kwargs))))
        return PyErr_Format(PyExc_TypeError, "%s() takes no arguments", cls->tp_name);
    return wrapper_create(cls);
}

int wrapper_traverse(PyObject *self, visitproc visit, void *arg)
{
    /* As the instances of any other class do. That is how pyobjpreserve.debug finds wrappers. */
    if (!(Py_TYPE(self)->tp_flags & Py_TPFLAGS_HEAPTYPE)) {
        Py_VISIT(Py_TYPE(self));
        if (is_abandoned_lease(self))
            return 0;
    }
#if WRAPPER_HAS_DICT
    Py_VISIT(((Wrapper *)self)->dict);
#endif
    return mirror_traverse(self, visit, arg);
}

int wrapper_clear(PyObject *self)
{
    mirror_clear(self);
#if WRAPPER_HAS_DICT
    Py_CLEAR(((Wrapper *)self)->dict);
#endif
    return 0;
}

void wrapper_free(PyObject *self, PyObject *baggage)
{
    PyObject_GC_UnTrack(self);
    POBJ_ASSERT(POBJ_PEEK(native_of(self)->wrapper) == self);
    POBJ_PAUSE("dealloc: about to disown");
    pobj_disown(native_of(self), baggage);
    PyObject_GC_Del(self);
}

#if WRAPPER_HAS_DICT
POBJ_HOT void wrapper_dealloc(PyObject *self) { wrapper_free(self, ((Wrapper *)self)->dict); }

static PyGetSetDef wrapper_getset[] = {
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL},
    {0},
};
#else
POBJ_HOT void wrapper_dealloc(PyObject *self) { wrapper_free(self, NULL); }
#endif

PyTypeObject Wrapper_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve._runtime.Wrapper",
    .tp_basicsize = sizeof(Wrapper),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
#if WRAPPER_HAS_DICT
    .tp_dictoffset = offsetof(Wrapper, dict),
    .tp_getset = wrapper_getset,
#endif
    .tp_new = wrapper_new,
    .tp_methods = wrapper_methods,
    .tp_traverse = wrapper_traverse,
    .tp_clear = wrapper_clear,
    .tp_dealloc = wrapper_dealloc,
};
