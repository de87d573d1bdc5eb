/* A handle's pointer in the form in which it was given: an int, a cdata or a ctypes pointer.
 *
 * A ctypes pointer is a cell that can be written, so a handle keeps a copy and hands out copies.
 * What `h.pointer` gives must also keep the handle alive, which each form does by holding a Tether.
 * A handle's pointer never changes, so nothing races here. */
#include "support.h"

typedef struct {
    PyObject_HEAD
    PyObject *wrapper;
    vectorcallfunc call;
} Tether;

static PyObject *copy_name, *objects_name, *keeps_name, *argtypes_name;

/* As the destructor of a cdata. */
static PyObject *do_nothing(PyObject *Py_UNUSED(self), PyObject *const *Py_UNUSED(args),
                            size_t Py_UNUSED(count), PyObject *Py_UNUSED(names))
{
    Py_RETURN_NONE;
}

static int tether_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(((Tether *)self)->wrapper);
    return 0;
}

static void tether_dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    Py_DECREF(((Tether *)self)->wrapper);
    PyObject_GC_Del(self);
}

PyTypeObject Tether_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve._runtime.Tether",
    .tp_basicsize = sizeof(Tether),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Tether, call),
    .tp_members =
        (PyMemberDef[]){{"handle", Py_T_OBJECT_EX, offsetof(Tether, wrapper), Py_READONLY, NULL},
                        {0}},
    .tp_traverse = tether_traverse,
    .tp_dealloc = tether_dealloc,
};

/* A pointer object with a finalizer may free its memory there, so there must be only one. */
static bool needs_copies(PyObject *pointer, int form)
{
    return form == FORM_CTYPES && !Py_TYPE(pointer)->tp_finalize;
}

/* Takes over both. */
static PyObject *keeping(PyObject *pointer, PyObject *kept)
{
    if (pointer && kept != Py_None && PyObject_GenericSetAttr(pointer, keeps_name, kept) < 0)
        Py_CLEAR(pointer);
    Py_DECREF(kept);
    return pointer;
}

static PyObject *copy_of(PyObject *pointer)
{
    return PyObject_CallMethodOneArg((PyObject *)Py_TYPE(pointer), copy_name, pointer);
}

PyObject *private_copy(PyObject *pointer, int form)
{
    if (form == FORM_INT && !PyLong_CheckExact(pointer))
        return PyNumber_Index(pointer); /* without another handle's Tether */
    if (!needs_copies(pointer, form))
        return Py_NewRef(pointer);
    PyObject *memory = PyObject_GetAttr(pointer, objects_name); /* that ctypes keeps for it */
    if (memory && PyDict_Check(memory))
        Py_SETREF(memory, PyDict_Copy(memory));
    return memory ? keeping(copy_of(pointer), memory) : NULL;
}

PyObject *lent_pointer(handle *self)
{
    PyObject *pointer = self->pointer;
    return needs_copies(pointer, self->form) ? copy_of(pointer) : Py_NewRef(pointer);
}

PyObject *tied_pointer(handle *self)
{
    if (self->form == FORM_CTYPES && !needs_copies(self->pointer, self->form))
        return Py_NewRef(self->pointer);
    Tether *tether = PyObject_GC_New(Tether, &Tether_Type);
    if (!tether)
        return NULL;
    tether->wrapper = Py_NewRef(wrapper_of(self));
    tether->call = do_nothing;
    PyObject_GC_Track(tether);
    if (self->form != FORM_CFFI)
        return keeping(self->form == FORM_INT ? PyObject_CallOneArg(helpers.tied_int, self->pointer)
                                              : copy_of(self->pointer),
                       (PyObject *)tether);
    bool is_plain = Py_TYPE(self->pointer)->tp_base == &PyBaseObject_Type;
    PyObject *pointer = is_plain ? Py_NewRef(self->pointer)
                                 : PyObject_CallOneArg(helpers.with_length, self->pointer);
    if (pointer)
        Py_SETREF(pointer, cffi_gc(pointer, (PyObject *)tether));
    Py_DECREF(tether);
    return pointer;
}

PyObject *call_with_pointer(PyObject *kind, int which, PyObject *pointer)
{
    PyObject *function = kind_item(kind, which), *void_pointer = kind_item(kind, KIND_VOID_POINTER);
    /* Without argtypes, ctypes passes an int as 32 bits. They may be set at any time. */
    if (void_pointer == Py_None || !PyLong_Check(pointer))
        return PyObject_CallOneArg(function, pointer);
    PyObject *argtypes;
    if (PyObject_GetOptionalAttr(function, argtypes_name, &argtypes) < 0)
        return NULL;
    PyObject *whole =
        argtypes == Py_None ? PyObject_CallOneArg(void_pointer, pointer) : Py_NewRef(pointer);
    Py_XDECREF(argtypes);
    PyObject *result = whole ? PyObject_CallOneArg(function, whole) : NULL;
    Py_XDECREF(whole);
    return result;
}

int forms_setup(void)
{
    return (copy_name = PyUnicode_InternFromString("from_buffer_copy")) &&
                   (objects_name = PyUnicode_InternFromString("_objects")) &&
                   (argtypes_name = PyUnicode_InternFromString("argtypes")) &&
                   (keeps_name = PyUnicode_InternFromString("_pyobjpreserve_keeps"))
               ? 0
               : -1;
}
