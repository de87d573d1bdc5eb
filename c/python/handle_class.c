/* The methods of Handle, and the context manager of its borrow(). */
#include "handle.h"

static PyObject *kind_attribute;

static handle *handle_of(PyObject *self)
{
    pobj_object *object = native_of(self);
    return (handle *)(POBJ_UNLIKELY(object->type != &handle_type)
                          ? native_typed(self, &handle_type, "Handle")
                          : object);
}

static POBJ_COLD PyObject *refuse_use(PyObject *self, const char *role)
{
    bool ready = atomic_load(&((handle *)native_of(self))->state) & HANDLE_READY;
    return PyErr_Format(
        PyExc_ValueError,
        ready ? "%s %s is closed"
              : "%s %s has no pointer: its __init__ must call super().__init__(pointer)",
        role, Py_TYPE(self)->tp_name);
}

/* A new reference to the class's (family, free, retain). */
static PyObject *kind_of(PyTypeObject *cls)
{
    PyObject *kind = _PyType_LookupRef(cls, kind_attribute);
    if (kind && PyTuple_CheckExact(kind) && PyTuple_GET_SIZE(kind) == KIND_SIZE)
        return kind;
    Py_XDECREF(kind);
    return PyErr_Format(PyExc_TypeError,
                        "%s stands for no kind of pointer: use a subclass of Handle, such as class "
                        "Document(Handle, free=lib.free_document)",
                        cls->tp_name);
}

/* Begins a use of the owner, which may be None. */
static int use_owner(PyObject *value, handle **owner)
{
    *owner = NULL;
    if (value == Py_None)
        return 0;
    if (!is_wrapper(value) || native_of(value)->type != &handle_type) {
        PyErr_Format(PyExc_TypeError, "the owner must be a Handle or None, not %T", value);
        return -1;
    }
    if (!handle_begin_use((handle *)native_of(value)))
        return refuse_use(value, "the owning"), -1;
    *owner = (handle *)native_of(value);
    return 0;
}

static void fill(handle *self, PyObject *kind, PyObject *pointer, uintptr_t address)
{
    self->kind = Py_NewRef(kind);
    self->pointer = Py_NewRef(pointer);
    self->address = address;
}

static int make_findable(handle *self)
{
    if (!atomic_load(&self->head.weakref))
        pobj_host_make_weakref(&self->head);
    return atomic_load(&self->head.weakref) ? 0 : (PyErr_NoMemory(), -1);
}

/* ---- Taking a pointer. If that fails, it is still the caller's. ---- */

static int take(PyObject *wrapper, handle *self, PyObject *kind, PyObject *pointer,
                PyObject *owning)
{
    uintptr_t address;
    handle *owner;
    if (read_pointer(pointer, &address) < 0)
        return -1;
    if (!address)
        return PyErr_Format(PyExc_ValueError, "%s was given a NULL pointer",
                            Py_TYPE(wrapper)->tp_name),
               -1;
    if (make_findable(self) < 0 || use_owner(owning, &owner) < 0)
        return -1;
    uint64_t empty = 0;
    PyObject *rival = NULL;
    if (!atomic_compare_exchange_strong(&self->state, &empty, HANDLE_CLAIMED)) {
        PyErr_Format(PyExc_ValueError, "this %s has been given a pointer already",
                     Py_TYPE(wrapper)->tp_name);
    } else {
        fill(self, kind, pointer, address);
        if (table_enter(self, &rival) > 0) {
            handle_open(self, owner);
            return 0;
        }
        Py_CLEAR(self->kind);
        Py_CLEAR(self->pointer);
        atomic_store(&self->state, 0);
    }
    if (rival)
        PyErr_Format(PyExc_ValueError,
                     "a live %s has the pointer 0x%zx already: use find() or of()",
                     Py_TYPE(rival)->tp_name, (size_t)address);
    Py_XDECREF(rival);
    handle_end_use(owner);
    return -1;
}

static int handle_init(PyObject *wrapper, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"pointer", "owner", NULL};
    PyObject *pointer, *owner = Py_None;
    if (!kwargs && PyTuple_GET_SIZE(args) == 1)
        pointer = PyTuple_GET_ITEM(args, 0);
    else if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O|O:Handle", keywords, &pointer, &owner))
        return -1;
    handle *self = handle_of(wrapper);
    PyObject *kind = self ? kind_of(Py_TYPE(wrapper)) : NULL;
    int status = kind ? take(wrapper, self, kind, pointer, owner) : -1;
    Py_XDECREF(kind);
    return status;
}

static void discard(handle *self)
{
    Py_DECREF(self->kind);
    Py_DECREF(self->pointer);
    pobj_discard(&self->head);
}

/* The handle enters the table before it gets a wrapper, so the loser of a race never has one. */
static PyObject *create(PyTypeObject *cls, PyObject *kind, PyObject *pointer, uintptr_t address,
                        handle *owner, bool *created)
{
    handle *self = (handle *)pobj_allocate(&handle_type, 0);
    if (!self)
        return PyErr_NoMemory();
    atomic_init(&self->state, HANDLE_CLAIMED);
    fill(self, kind, pointer, address);
    PyObject *wrapper = NULL;
    if (table_enter(self, &wrapper) <= 0) {
        discard(self);
        return wrapper;
    }
    POBJ_PAUSE("handle: entered");
    if ((wrapper = wrapper_allocate(cls, &self->head)))
        pobj_publish_wrapped(&self->head, wrapper);
    if ((*created = wrapper && make_findable(self) == 0)) {
        handle_open(self, owner);
        return wrapper;
    }
    table_remove(self);
    if (wrapper)
        Py_DECREF(wrapper);
    else
        discard(self);
    return NULL;
}

static int call_retain(PyObject *kind, PyObject *pointer)
{
    PyObject *result = PyObject_CallOneArg(PyTuple_GET_ITEM(kind, KIND_RETAIN), pointer);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static PyObject *find_or_create(PyTypeObject *cls, PyObject *kind, PyObject *pointer,
                                PyObject *owning, bool steal)
{
    uintptr_t address;
    handle *owner;
    bool counted = PyTuple_GET_ITEM(kind, KIND_RETAIN) != Py_None, created = false;
    if (steal && !counted)
        return PyErr_Format(PyExc_TypeError,
                            "steal=True is for a class with retain=, which %s is not",
                            cls->tp_name);
    if (native_type_of_class(cls) != &handle_type || (cls->tp_flags & Py_TPFLAGS_IS_ABSTRACT))
        return PyErr_Format(PyExc_TypeError, "cannot create %s instances: it is abstract",
                            cls->tp_name);
    if (read_pointer(pointer, &address) < 0)
        return NULL;
    if (!address)
        Py_RETURN_NONE;
    PyObject *wrapper = table_find(family_of(kind), address);
    bool surplus = steal;
    if (!wrapper) {
        pace();
        if (use_owner(owning, &owner) < 0)
            return NULL;
        if (!counted || steal || call_retain(kind, pointer) == 0) {
            wrapper = create(cls, kind, pointer, address, owner, &created);
            surplus = counted && !created && (wrapper || !steal);
        }
        if (!created)
            handle_end_use(owner);
    }
    if (surplus)
        call_free(kind, pointer);
    return wrapper;
}

static PyObject *handle_find_or_create(PyObject *cls, PyObject *const *args, Py_ssize_t count,
                                       PyObject *names)
{
    static char *keywords[] = {"pointer", "owner", "steal", NULL};
    PyObject *pointer = count ? args[0] : NULL, *owner = count > 1 ? args[1] : Py_None;
    int steal = 0;
    if (count == 1 && names && PyTuple_GET_SIZE(names) == 1 &&
        PyUnicode_EqualToUTF8(PyTuple_GET_ITEM(names, 0), "owner"))
        owner = args[1];
    else if ((names || count < 1 || count > 2) &&
             parse_fast_call(args, count, names, "O|O$p:of", keywords, &pointer, &owner, &steal) <
                 0)
        return NULL;
    PyObject *kind = kind_of((PyTypeObject *)cls);
    PyObject *wrapper =
        kind ? find_or_create((PyTypeObject *)cls, kind, pointer, owner, steal) : NULL;
    Py_XDECREF(kind);
    return wrapper;
}

static PyObject *find_in(PyObject *family, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    static char *keywords[] = {"pointer", NULL};
    PyObject *pointer = count ? args[0] : NULL;
    uintptr_t address;
    if (((names || count != 1) &&
         parse_fast_call(args, count, names, "O:find", keywords, &pointer) < 0) ||
        read_pointer(pointer, &address) < 0)
        return NULL;
    PyObject *wrapper = table_find(family, address);
    return wrapper ? wrapper : Py_NewRef(Py_None);
}

static PyObject *handle_find(PyObject *cls, PyObject *const *args, Py_ssize_t count,
                             PyObject *names)
{
    PyObject *kind = kind_of((PyTypeObject *)cls);
    PyObject *found = kind ? find_in(family_of(kind), args, count, names) : NULL;
    Py_XDECREF(kind);
    return found;
}

#define FIND_DOC                                                                                   \
    "The live, open handle of that address in this family, or None. A stale pointer is safe."

/* find() for one family. Unlike a class method it is not bound anew, or counted, at each call. */
static PyObject *make_finder(PyObject *Py_UNUSED(cls), PyObject *family)
{
    static PyMethodDef definition = {"find", AS_METHOD(find_in), METH_FASTCALL | METH_KEYWORDS,
                                     "find(pointer)\n--\n\n" FIND_DOC};
    PyObject *finder = PyCFunction_New(&definition, family);
#if PY_VERSION_HEX >= 0x030E0000
    if (finder)
        PyUnstable_Object_EnableDeferredRefcount(finder);
#endif
    return finder;
}

/* ---- Using it ---- */

static PyObject *get_pointer(PyObject *wrapper, void *Py_UNUSED(closure))
{
    handle *self = handle_of(wrapper);
    return !self                  ? NULL
           : handle_is_open(self) ? Py_NewRef(self->pointer)
                                  : refuse_use(wrapper, "this");
}

static PyObject *get_owner(PyObject *wrapper, void *Py_UNUSED(closure))
{
    handle *self = handle_of(wrapper);
    return self ? read_field(&self->head, &self->owner) : NULL;
}

static PyObject *get_closed(PyObject *wrapper, void *Py_UNUSED(closure))
{
    handle *self = handle_of(wrapper);
    return self ? PyBool_FromLong(!handle_is_open(self)) : NULL;
}

static PyObject *address_method(PyObject *wrapper, PyObject *Py_UNUSED(ignored))
{
    handle *self = handle_of(wrapper);
    return self ? PyLong_FromSize_t(handle_is_open(self) ? self->address : 0) : NULL;
}

static PyObject *close_method(PyObject *wrapper, PyObject *Py_UNUSED(ignored))
{
    handle *self = handle_of(wrapper);
    return !self || handle_close(self) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *enter_method(PyObject *wrapper, PyObject *Py_UNUSED(ignored))
{
    handle *self = handle_of(wrapper);
    return !self ? NULL : handle_is_open(self) ? Py_NewRef(wrapper) : refuse_use(wrapper, "this");
}

/* By name, since a subclass may do more on closing. */
static PyObject *exit_method(PyObject *wrapper, PyObject *const *Py_UNUSED(args),
                             Py_ssize_t Py_UNUSED(count))
{
    PyObject *result = PyObject_CallMethod(wrapper, "close", NULL);
    Py_XDECREF(result);
    return result ? Py_NewRef(Py_None) : NULL;
}

typedef struct {
    PyObject_HEAD
    PyObject *wrapper;
    _Atomic size_t uses;
} Borrow;

static PyObject *borrow_method(PyObject *wrapper, PyObject *Py_UNUSED(ignored))
{
    Borrow *borrow = handle_of(wrapper) ? PyObject_GC_New(Borrow, &Borrow_Type) : NULL;
    if (borrow) {
        borrow->wrapper = Py_NewRef(wrapper);
        atomic_init(&borrow->uses, 0);
        PyObject_GC_Track(borrow);
    }
    return (PyObject *)borrow;
}

static PyObject *borrow_enter(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    handle *used = (handle *)native_of(((Borrow *)self)->wrapper);
    if (!handle_begin_use(used))
        return refuse_use(((Borrow *)self)->wrapper, "this");
    atomic_fetch_add(&((Borrow *)self)->uses, 1);
    return Py_NewRef(used->pointer);
}

static bool end_borrow(Borrow *self)
{
    size_t uses = atomic_load(&self->uses);
    while (uses && !atomic_compare_exchange_weak(&self->uses, &uses, uses - 1)) {
    }
    if (uses)
        handle_end_use((handle *)native_of(self->wrapper));
    return uses;
}

static PyObject *borrow_exit(PyObject *self, PyObject *const *Py_UNUSED(args),
                             Py_ssize_t Py_UNUSED(count))
{
    return end_borrow((Borrow *)self)
               ? Py_NewRef(Py_None)
               : PyErr_Format(PyExc_RuntimeError, "this borrow has not begun, or has ended");
}

static int borrow_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(((Borrow *)self)->wrapper);
    return 0;
}

/* A Ctrl-C can come between a with block's __enter__ and the point from which __exit__ is sure. */
static void borrow_dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    while (end_borrow((Borrow *)self)) {
    }
    Py_DECREF(((Borrow *)self)->wrapper);
    PyObject_GC_Del(self);
}

static PyMethodDef borrow_methods[] = {
    {"__enter__", borrow_enter, METH_NOARGS, NULL},
    {"__exit__", AS_METHOD(borrow_exit), METH_FASTCALL, NULL},
    {0},
};

PyTypeObject Borrow_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve._runtime.Borrow",
    .tp_basicsize = sizeof(Borrow),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_methods = borrow_methods,
    .tp_traverse = borrow_traverse,
    .tp_dealloc = borrow_dealloc,
};

static PyMethodDef handle_methods[] = {
    {"find", AS_METHOD(handle_find), METH_FASTCALL | METH_KEYWORDS | METH_CLASS,
     "find($type, /, pointer)\n--\n\n" FIND_DOC},
    {"_make_finder", make_finder, METH_O | METH_STATIC, NULL},
    {"of", AS_METHOD(handle_find_or_create), METH_FASTCALL | METH_KEYWORDS | METH_CLASS,
     "of($type, /, pointer, owner=None, *, steal=False)\n--\n\n"
     "Find the handle, or create it without calling __init__. None for NULL.\n\n"
     "In a class with retain=, a new handle takes a reference of its own. With steal=True the\n"
     "caller gives one instead, which is dropped if the handle exists."},
    {"borrow", borrow_method, METH_NOARGS,
     "borrow($self, /)\n--\n\nA with block that gives the pointer, and holds off its free."},
    {"close", close_method, METH_NOARGS,
     "close($self, /)\n--\n\nClose this handle and all that it owns, without waiting for borrows."},
    {"_open_address", address_method, METH_NOARGS, NULL},
    {"__enter__", enter_method, METH_NOARGS, NULL},
    {"__exit__", AS_METHOD(exit_method), METH_FASTCALL, NULL},
    {0},
};

static PyGetSetDef handle_getsets[] = {
    {"pointer", get_pointer, NULL, "The pointer as it was given. ValueError once closed.", NULL},
    {"owner", get_owner, NULL, "The handle that is freed only after this one, or None.", NULL},
    {"closed", get_closed, NULL, "Whether the pointer can no longer be had.", NULL},
    {0},
};

PyTypeObject HandleBase_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve._runtime.HandleBase",
    .tp_base = &Wrapper_Type,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_init = handle_init,
    .tp_methods = handle_methods,
    .tp_getset = handle_getsets,
};

int handles_setup(void)
{
    pobj_type_enlist(&handle_type);
    kind_attribute = PyUnicode_InternFromString("__handle__");
    return kind_attribute ? 0 : -1;
}
