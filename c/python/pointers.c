/* Foreign pointers as Python holds them: cffi's cdata, ctypes pointers and ints. Also the ways
 * between those and our own objects, for pyobjpreserve.ffi and pyobjpreserve.userdata.
 *
 * cffi's functions are looked up on first use, and kept for good. Threads that race to do so find
 * the same ones. */
#include "runtime.h"

/* ---- cffi, through the function table that its compiled modules use ---- */

enum { CFFI_FROM_POINTER = 10, CFFI_TO_POINTER = 11 };

typedef struct {
    PyObject *(*from_pointer)(char *address, PyObject *ctype);
    char *(*to_pointer)(PyObject *cdata, PyObject *ctype);
    PyObject *cdata_class, *void_pointer, *typeof_, *gc;
} cffi_backend;

static _Atomic(const cffi_backend *) cffi;

static PyObject *kept(PyObject *value)
{
    if (value)
        refcount_keep_forever(value);
    return value;
}

/* NULL, with no exception, until the program has imported cffi. */
static POBJ_COLD const cffi_backend *find_cffi(void)
{
    PyObject *module;
    if (PyDict_GetItemStringRef(PyImport_GetModuleDict(), "_cffi_backend", &module) <= 0)
        return NULL;
    cffi_backend *found = pobj_alloc_zeroed(1, sizeof *found);
    PyObject *capsule = found ? PyObject_GetAttrString(module, "_C_API") : PyErr_NoMemory();
    void **table = capsule ? PyCapsule_GetPointer(capsule, "cffi") : NULL;
    Py_XDECREF(capsule);
    bool ok =
        table && (found->cdata_class = kept(PyObject_GetAttrString(module, "_CDataBase"))) &&
        (found->typeof_ = kept(PyObject_GetAttrString(module, "typeof"))) &&
        (found->gc = kept(PyObject_GetAttrString(module, "gcp"))) &&
        (found->void_pointer = PyObject_CallMethod(
             module, "new_pointer_type", "N", PyObject_CallMethod(module, "new_void_type", NULL)));
    Py_DECREF(module);
    if (!ok) {
        free(found);
        return NULL;
    }
    memcpy(&found->from_pointer, &table[CFFI_FROM_POINTER], sizeof(void *));
    memcpy(&found->to_pointer, &table[CFFI_TO_POINTER], sizeof(void *));
    atomic_store(&cffi, found); /* a thread that raced us has found the same */
    return found;
}

static const cffi_backend *get_cffi(void)
{
    const cffi_backend *backend = atomic_load(&cffi);
    return backend ? backend : find_cffi();
}

/* ---- Any pointer ---- */

/* A ctypes pointer is a buffer of one item, whose format is that of a pointer. */
static bool read_ctypes_pointer(PyObject *value, uintptr_t *address)
{
    Py_buffer view;
    if (PyObject_GetBuffer(value, &view, PyBUF_FULL_RO) < 0) {
        PyErr_Clear();
        return false;
    }
    const char *code = view.format ? view.format + strspn(view.format, "<>@=") : "B";
    bool is_pointer = !view.ndim && view.len == sizeof *address && *code &&
                      (strchr("&X", *code) || (strchr("PzZ", *code) && !code[1]));
    if (is_pointer)
        memcpy(address, view.buf, sizeof *address);
    PyBuffer_Release(&view);
    return is_pointer;
}

int read_pointer(PyObject *value, uintptr_t *address)
{
    *address = 0;
    if (value == Py_None) /* how ctypes gives a NULL c_void_p */
        return FORM_INT;
    if (PyLong_Check(value) && !PyBool_Check(value)) {
        *address = (uintptr_t)PyLong_AsSize_t(value);
        if (*address != UINTPTR_MAX || !PyErr_Occurred())
            return FORM_INT;
        PyErr_SetString(PyExc_ValueError, "an address cannot be negative, or wider than a pointer");
        return -1;
    }
    const cffi_backend *backend = atomic_load(&cffi);
    if (!backend || !PyObject_TypeCheck(value, (PyTypeObject *)backend->cdata_class)) {
        if (PyObject_CheckBuffer(value) && read_ctypes_pointer(value, address))
            return FORM_CTYPES;
        if (!(backend = get_cffi()) ||
            !PyObject_TypeCheck(value, (PyTypeObject *)backend->cdata_class)) {
            if (!PyErr_Occurred())
                PyErr_Format(PyExc_TypeError,
                             "a pointer is a cffi cdata, a ctypes pointer or an int, not %T",
                             value);
            return -1;
        }
    }
    *address = (uintptr_t)backend->to_pointer(value, backend->void_pointer);
    return !*address && PyErr_Occurred() ? -1 : FORM_CFFI;
}

PyObject *cffi_gc(PyObject *cdata, PyObject *destructor)
{
    return PyObject_Vectorcall(atomic_load(&cffi)->gc, (PyObject *[]){cdata, destructor}, 2, NULL);
}

/* ---- pyobjpreserve.ffi ---- */

static _Atomic(PyObject *) object_pointer; /* the ctype of pobj_object * */

static PyObject *open_cffi_door(PyObject *Py_UNUSED(module), PyObject *null)
{
    uintptr_t address;
    const cffi_backend *backend = read_pointer(null, &address) < 0 ? NULL : get_cffi();
    PyObject *ctype = backend ? PyObject_CallOneArg(backend->typeof_, null) : NULL;
    if (!ctype)
        return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ImportError, "cffi is not imported");
    atomic_store(&object_pointer, kept(ctype));
    Py_RETURN_NONE;
}

static const cffi_backend *door(void)
{
    if (atomic_load(&object_pointer))
        return atomic_load(&cffi);
    PyErr_SetString(PyExc_ImportError, "import pyobjpreserve.ffi first");
    return NULL;
}

static PyObject *cdata_of(PyObject *value, const char *what)
{
    const cffi_backend *backend = door();
    pobj_object *object = backend && value != Py_None ? native_checked(value, what) : NULL;
    if (!object && (!backend || value != Py_None))
        return NULL;
    return backend->from_pointer((char *)object, atomic_load(&object_pointer));
}

static PyObject *borrow_cdata(PyObject *Py_UNUSED(module), PyObject *value)
{
    return cdata_of(value, "borrow_cdata()");
}

/* The one argument of a fast call, which may be given by name, and an optional flag after it. */
static int parse_door(PyObject *const *args, Py_ssize_t count, PyObject *names, const char *format,
                      char **keywords, PyObject **value, int *flag)
{
    *flag = 0;
    if (count == 1 && !names) {
        *value = args[0];
        return 0;
    }
    return parse_fast_call(args, count, names, format, keywords, value, flag);
}

static PyObject *to_cdata(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count,
                          PyObject *names)
{
    static char *keywords[] = {"obj", NULL};
    PyObject *value;
    int unused;
    if (parse_door(args, count, names, "O:to_cdata", keywords, &value, &unused) < 0)
        return NULL;
    pace();
    PyObject *pointer = cdata_of(value, "to_cdata()");
    if (!pointer || value == Py_None)
        return pointer;
    PyObject *lease = lease_new(native_of(value)), *owner = lease ? cffi_gc(pointer, lease) : NULL;
    if (lease && !owner)
        lease_end(lease);
    Py_XDECREF(lease);
    Py_DECREF(pointer);
    return owner;
}

static PyObject *from_cdata(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count,
                            PyObject *names)
{
    static char *keywords[] = {"ptr", "steal", NULL};
    PyObject *value;
    int steal;
    const cffi_backend *backend = door();
    if (!backend || parse_door(args, count, names, "O|p:from_cdata", keywords, &value, &steal) < 0)
        return NULL;
    if (!PyObject_TypeCheck(value, (PyTypeObject *)backend->cdata_class))
        return PyErr_Format(PyExc_TypeError, "from_cdata() needs a cdata 'pobj_object *', not '%T'",
                            value);
    PyObject *ctype = PyObject_CallOneArg(backend->typeof_, value);
    if (!ctype)
        return NULL;
    bool exact = ctype == atomic_load(&object_pointer),
         fits = exact || ctype == backend->void_pointer;
    pobj_object *object = fits ? (pobj_object *)backend->to_pointer(value, ctype) : NULL;
    if (!fits || (object && !exact)) {
        PyObject *name = PyObject_GetAttrString(ctype, "cname");
        if (name)
            PyErr_Format(PyExc_TypeError, "from_cdata() needs a cdata 'pobj_object *', not %R",
                         name);
        Py_XDECREF(name);
        Py_DECREF(ctype);
        return NULL;
    }
    Py_DECREF(ctype);
    PyObject *wrapper = steal || !object ? wrap_owned(object) : pobj_wrap(object);
    if (wrapper)
        pace();
    return wrapper;
}

/* ---- pyobjpreserve.userdata ---- */

static PyObject *userdata_new(PyObject *Py_UNUSED(module), PyObject *value)
{
    pace();
    pobj_object *object = is_wrapper(value) ? pobj_unwrap(value) : pobj_box_new(value);
    PyObject *address = object ? PyLong_FromVoidPtr(object) : NULL;
    if (!address)
        pobj_release(object);
    return address;
}

static pobj_object *object_at(PyObject *pointer)
{
    uintptr_t address;
    if (read_pointer(pointer, &address) >= 0 && !address)
        PyErr_SetString(PyExc_ValueError, "the user data is NULL");
    return PyErr_Occurred() ? NULL : (pobj_object *)address;
}

static PyObject *userdata_get(PyObject *Py_UNUSED(module), PyObject *pointer)
{
    pobj_object *object = object_at(pointer);
    return object ? unbox(pobj_wrap(object)) : NULL;
}

static PyObject *userdata_release(PyObject *Py_UNUSED(module), PyObject *pointer)
{
    pobj_object *object = object_at(pointer);
    pobj_release(object);
    return object ? Py_NewRef(Py_None) : NULL;
}

static PyObject *release_address(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyLong_FromSize_t((uintptr_t)pobj_release_later);
}

PyMethodDef pointer_functions[] = {
    {"open_cffi_door", open_cffi_door, METH_O, NULL},
    {"borrow_cdata", borrow_cdata, METH_O,
     "borrow_cdata(obj, /)\n--\n\n"
     "Return a pobj_object * that is valid for as long as the caller keeps obj. None gives NULL."},
    {"to_cdata", AS_METHOD(to_cdata), METH_FASTCALL | METH_KEYWORDS,
     "to_cdata(obj)\n--\n\n"
     "Return a pobj_object * that owns one strong reference until the cdata is dropped.\n\n"
     "None gives NULL. After ffi.gc(pointer, None) the reference is the caller's to release."},
    {"from_cdata", AS_METHOD(from_cdata), METH_FASTCALL | METH_KEYWORDS,
     "from_cdata(ptr, steal=False)\n--\n\n"
     "Return the one wrapper of a pobj_object *, or None for NULL.\n\n"
     "With steal=True the caller's reference is taken over, also if wrapping fails."},
    {"userdata_new", userdata_new, METH_O, NULL},
    {"userdata_get", userdata_get, METH_O, NULL},
    {"userdata_release", userdata_release, METH_O, NULL},
    {"release_address", release_address, METH_NOARGS, NULL},
    {0},
};
