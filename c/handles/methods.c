/* The methods of Handle, and this folder's part of the extension module. Each method only checks
 * its arguments and calls a lower floor. */
#include "declared.h"

static handle *handle_of(PyObject *self)
{
    pobj_object *object = native_of(self);
    return (handle *)(POBJ_UNLIKELY(object->type != &handle_type)
                          ? native_typed(self, &handle_type, "Handle")
                          : object);
}

static int handle_init(PyObject *wrapper, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"pointer", "owner", NULL};
    PyObject *pointer, *owner = Py_None;
    if (!kwargs && PyTuple_GET_SIZE(args) == 1)
        pointer = PyTuple_GET_ITEM(args, 0);
    else if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O|O:Handle", keywords, &pointer, &owner))
        return -1;
    return handle_of(wrapper) ? take_pointer(wrapper, pointer, owner, 0, &(taking){0}) : -1;
}

/* The call of a class that has no __new__ or __init__ of its own, with no tuple of arguments. */
static PyObject *construct(PyObject *object, PyObject *const *args, size_t flagged, PyObject *names)
{
    PyTypeObject *cls = (PyTypeObject *)object;
    Py_ssize_t count = PyVectorcall_NARGS(flagged);
    if (names || count < 1 || count > 2 || cls->tp_init != handle_init ||
        cls->tp_new != Wrapper_Type.tp_new)
        return call_as_usual(object, args, count, names);
    PyObject *self = wrapper_create(cls), *owner = count > 1 ? args[1] : Py_None;
    if (self && (!handle_of(self) || take_pointer(self, args[0], owner, 0, &(taking){0}) < 0))
        Py_CLEAR(self);
    return self;
}

static PyObject *of_method(PyObject *cls, PyObject *const *args, Py_ssize_t count, PyObject *names)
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
    return find_or_create((PyTypeObject *)cls, pointer, owner, steal ? TAKE_NEW : 0, &(taking){0});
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
    PyObject *wrapper = table_find(family, address, true);
    return wrapper ? wrapper : Py_NewRef(Py_None);
}

static PyObject *find_method(PyObject *cls, PyObject *const *args, Py_ssize_t count,
                             PyObject *names)
{
    PyObject *kind = kind_of((PyTypeObject *)cls);
    PyObject *found = kind ? find_in(kind_item(kind, KIND_FAMILY), args, count, names) : NULL;
    Py_XDECREF(kind);
    return found;
}

#define FIND_DOC                                                                                   \
    "The open handle of that address in this family, or None.\n\n"                                 \
    "It also gives a handle while its free runs, for the callbacks that free makes. It never\n"    \
    "reads through the pointer, so a stale one is safe."

/* find() for one family. Unlike a class method it is not bound anew, or counted, at each call. */
static PyObject *make_finder(PyObject *Py_UNUSED(module), PyObject *family)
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

static PyObject *get_pointer(PyObject *wrapper, void *Py_UNUSED(closure))
{
    handle *self = handle_of(wrapper);
    return !self ? NULL : is_open(self) ? tied_pointer(self) : refuse_use(self, "this");
}

static PyObject *get_owner(PyObject *wrapper, void *Py_UNUSED(closure))
{
    handle *self = handle_of(wrapper);
    return self ? read_field(&self->head, &self->owner) : NULL;
}

static PyObject *get_closed(PyObject *wrapper, void *Py_UNUSED(closure))
{
    handle *self = handle_of(wrapper);
    return self ? PyBool_FromLong(!is_open(self)) : NULL;
}

static PyObject *address_method(PyObject *wrapper, PyObject *Py_UNUSED(ignored))
{
    handle *self = handle_of(wrapper);
    return self ? PyLong_FromSize_t(is_open(self) ? self->address : 0) : NULL;
}

/* The one optional argument of a method. 0, 1, or -1 with an exception. */
static int parse_flag(PyObject *const *args, Py_ssize_t count, PyObject *names, const char *format,
                      char *name)
{
    int flag = 0;
    if ((count || names) &&
        parse_fast_call(args, count, names, format, (char *[]){name, NULL}, &flag) < 0)
        return -1;
    return flag;
}

static PyObject *close_method(PyObject *wrapper, PyObject *const *args, Py_ssize_t count,
                              PyObject *names)
{
    int wait = parse_flag(args, count, names, "|p:close", "wait");
    handle *self = wait < 0 ? NULL : handle_of(wrapper);
    return !self || close_explicitly(self, wait) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *borrow_method(PyObject *wrapper, PyObject *const *args, Py_ssize_t count,
                               PyObject *names)
{
    bool is_usual = !count && names && PyTuple_GET_SIZE(names) == 1 && args[0] == Py_True &&
                    PyUnicode_EqualToUTF8(PyTuple_GET_ITEM(names, 0), "lock");
    int locks = is_usual ? 1 : parse_flag(args, count, names, "|p:borrow", "lock");
    return locks >= 0 && handle_of(wrapper) ? borrow_new(wrapper, locks) : NULL;
}

static PyObject *enter_method(PyObject *wrapper, PyObject *Py_UNUSED(ignored))
{
    handle *self = handle_of(wrapper);
    return !self ? NULL : is_open(self) ? Py_NewRef(wrapper) : refuse_use(self, "this");
}

/* By name, since a subclass may do more on closing. */
static PyObject *exit_method(PyObject *wrapper, PyObject *const *Py_UNUSED(args),
                             Py_ssize_t Py_UNUSED(count))
{
    PyObject *result = PyObject_CallMethod(wrapper, "close", NULL);
    Py_XDECREF(result);
    return result ? Py_NewRef(Py_None) : NULL;
}

/* A pointer object with a finalizer is left out, so that no collection runs that before `free`. */
static int handle_traverse(PyObject *wrapper, visitproc visit, void *arg)
{
    if (is_handle(wrapper)) {
        handle *self = as_handle(wrapper);
        Py_VISIT(self->kind);
        if (self->pointer && !Py_TYPE(self->pointer)->tp_finalize)
            Py_VISIT(self->pointer);
    }
    return wrapper_traverse(wrapper, visit, arg);
}

static PyMethodDef handle_methods[] = {
    {"find", AS_METHOD(find_method), METH_FASTCALL | METH_KEYWORDS | METH_CLASS,
     "find($type, /, pointer)\n--\n\n" FIND_DOC},
    {"of", AS_METHOD(of_method), METH_FASTCALL | METH_KEYWORDS | METH_CLASS,
     "of($type, /, pointer, owner=None, *, steal=False)\n--\n\n"
     "Find the handle, or create it without calling `__init__`. None for NULL.\n\n"
     "In a class with retain=, a new handle takes a reference of its own. With steal=True the\n"
     "caller gives one instead, which is dropped if the handle exists."},
    {"borrow", AS_METHOD(borrow_method), METH_FASTCALL | METH_KEYWORDS,
     "borrow($self, /, lock=False)\n--\n\n"
     "A with block that gives the pointer, and holds off its free.\n\n"
     "With lock=True it also holds the lock that declared calls take."},
    {"close", AS_METHOD(close_method), METH_FASTCALL | METH_KEYWORDS,
     "close($self, /, wait=False)\n--\n\n"
     "Close this handle and all that it owns, and raise what their frees raise.\n\n"
     "A borrow holds off the free until it ends. With wait=True, this waits for the borrows of\n"
     "other threads. Closing twice is fine."},
    {"_open_address", address_method, METH_NOARGS, NULL},
    {"__enter__", enter_method, METH_NOARGS, NULL},
    {"__exit__", AS_METHOD(exit_method), METH_FASTCALL, NULL},
    {0},
};

static PyGetSetDef handle_getsets[] = {
    {"pointer", get_pointer, NULL,
     "The pointer in the form in which it was given. It keeps the handle alive, but does not stop\n"
     "another thread from closing it. ValueError once closed.",
     NULL},
    {"owner", get_owner, NULL, "The handle that is freed only after this one, or None.", NULL},
    {"closed", get_closed, NULL, "Whether the pointer can no longer be had.", NULL},
    {0},
};

static PyTypeObject HandleBase_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve._runtime.HandleBase",
    .tp_base = &Wrapper_Type,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_init = handle_init,
    .tp_traverse = handle_traverse,
    .tp_clear = wrapper_clear,
    .tp_methods = handle_methods,
    .tp_getset = handle_getsets,
};

/* ---- The module ---- */

/* The first stay, since other threads use them without a reference. */
static PyObject *install_helpers(PyObject *Py_UNUSED(module), PyObject *args)
{
    python_helpers given;
    if (!PyArg_ParseTuple(args, "OOOOO", &given.tied_int, &given.new_kept, &given.untangle,
                          &given.in_order, &given.with_length))
        return NULL;
    if (!helpers.tied_int) {
        Py_INCREF(args);
        helpers = given;
    }
    Py_RETURN_NONE;
}

static PyObject *prepare_handle_class(PyObject *Py_UNUSED(module), PyObject *cls)
{
    if (!PyType_Check(cls) || !PyType_IsSubtype((PyTypeObject *)cls, &HandleBase_Type))
        return PyErr_Format(PyExc_TypeError, "%R is not a subclass of Handle", cls);
    prepare_class((PyTypeObject *)cls);
    shorten_construction((PyTypeObject *)cls);
    if (Py_IS_TYPE(cls, &PyType_Type) && ((PyTypeObject *)cls)->tp_init == handle_init)
        ((PyTypeObject *)cls)->tp_vectorcall = construct;
    Py_RETURN_NONE;
}

static PyObject *keep_loaded(PyObject *Py_UNUSED(module), PyObject *function)
{
    uintptr_t address;
    if (read_pointer(function, &address) < 0)
        return NULL;
    keep_library_loaded(address);
    Py_RETURN_NONE;
}

static void drop_hidden(PyObject *capsule) { Py_DECREF(PyCapsule_GetPointer(capsule, NULL)); }

static PyObject *hide(PyObject *Py_UNUSED(module), PyObject *value)
{
    PyObject *capsule = PyCapsule_New(value, NULL, drop_hidden);
    if (capsule)
        Py_INCREF(value);
    return capsule;
}

static PyMethodDef functions[] = {
    {"make_finder", make_finder, METH_O, NULL},
    {"install_helpers", install_helpers, METH_VARARGS, NULL},
    {"prepare_handle_class", prepare_handle_class, METH_O, NULL},
    {"keep_loaded", keep_loaded, METH_O, NULL},
    {"hide", hide, METH_O, NULL},
    {0},
};

int handles_setup(void)
{
    pobj_watcher = settle_released;
    return threads_setup() < 0 || clearing_setup() < 0 || forms_setup() < 0 ||
                   wrappers_setup() < 0 || shelter_setup() < 0 || tree_setup() < 0 ||
                   take_setup() < 0 || garbage_setup() < 0 || declared_setup() < 0 ||
                   PyType_Ready(&HandleBase_Type) < 0
               ? -1
               : close_setup(&HandleBase_Type);
}

int handles_export(PyObject *module)
{
    PyTypeObject *types[] = {&HandleBase_Type, &Borrow_Type,   &View_Type,
                             &Tether_Type,     &Function_Type, &Callback_Type};
    PyMethodDef *groups[] = {functions,        holder_functions,  ring_functions,
                             borrow_functions, garbage_functions, declared_functions};
    return add_to_module(module, types, Py_ARRAY_LENGTH(types), groups, Py_ARRAY_LENGTH(groups));
}
