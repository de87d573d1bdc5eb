/* bind.callback: a Python function that C calls, and whose exception must get past C.
 *
 * The exception is left in the frame of the declared call or the free that this thread is in. That
 * is done in C because a Ctrl-C can strike a Python wrapper before its `try`. */
#include "declared.h"

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *dict, *function, *error_value;
} Callback;

static PyObject *call_back(PyObject *object, PyObject *const *args, size_t count, PyObject *names)
{
    Callback *self = (Callback *)object;
    thread *me = this_thread();
    if (me->shelters) /* the last flush of a free is not to be interrupted either */
        shelter_from_signals();
    PyObject *result = PyObject_Vectorcall(self->function, args, count, names);
    if (result)
        return result;
    PyObject *error = PyErr_GetRaisedException();
    if (me->top && fail_frame(me->top, error))
        return Py_NewRef(self->error_value);
    PyObject *pending = shelter_begin(me);
    if (!postpone_interrupt(error)) {
        PyErr_SetRaisedException(error);
        PyErr_FormatUnraisable("Exception ignored in the callback %R", self->function);
    }
    shelter_end(me, pending);
    return Py_NewRef(self->error_value);
}

static PyObject *callback_new(PyTypeObject *cls, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *function, *error_value;
    if (!PyArg_ParseTuple(args, "OO", &function, &error_value))
        return NULL;
    Callback *self = (Callback *)PyType_GenericAlloc(cls, 0);
    if (self) {
        self->vectorcall = call_back;
        self->function = Py_NewRef(function);
        self->error_value = Py_NewRef(error_value);
    }
    return (PyObject *)self;
}

static int callback_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(((Callback *)self)->dict);
    Py_VISIT(((Callback *)self)->function);
    Py_VISIT(((Callback *)self)->error_value);
    return 0;
}

static void callback_dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    Py_TRASHCAN_BEGIN(self, callback_dealloc) Py_XDECREF(((Callback *)self)->dict);
    Py_XDECREF(((Callback *)self)->function);
    Py_XDECREF(((Callback *)self)->error_value);
    PyObject_GC_Del(self);
    Py_TRASHCAN_END
}

PyTypeObject Callback_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve._runtime.Callback",
    .tp_basicsize = sizeof(Callback),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_new = callback_new,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Callback, vectorcall),
    .tp_dictoffset = offsetof(Callback, dict),
    .tp_descr_get = bind_to_instance,
    .tp_getset = dict_getsets,
    .tp_traverse = callback_traverse,
    .tp_dealloc = callback_dealloc,
};
