/* Whether ops are recorded, and what else is switched on, for one thread or asyncio task.
 *
 * The mode is in a context variable, which gives each task its own. A new thread may inherit its
 * parent's variables, so a mode also names its thread, and any other thread starts afresh. */
#include "autograd.h"

typedef struct {
    PyObject_HEAD
    uint64_t thread;
    mode_flags flags;
    PyObject *state; /* Python's, or NULL */
} Mode;

static PyObject *variable;

static int mode_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(((Mode *)self)->state);
    return 0;
}

static void mode_dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(((Mode *)self)->state);
    PyObject_GC_Del(self);
}

PyTypeObject Mode_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve.tensor._native.Mode",
    .tp_basicsize = sizeof(Mode),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_traverse = mode_traverse,
    .tp_dealloc = mode_dealloc,
};

int mode_setup(void)
{
    if (PyType_Ready(&Mode_Type) < 0)
        return -1;
    variable = PyContextVar_New("pyobjpreserve.tensor.mode", NULL);
    return variable ? 0 : -1;
}

static Mode *install_mode(mode_flags flags, PyObject *state)
{
    Mode *mode = (Mode *)PyType_GenericAlloc(&Mode_Type, 0);
    if (!mode)
        return NULL;
    mode->thread = PyThreadState_Get()->id;
    mode->flags = flags;
    mode->state = Py_XNewRef(state);
    PyObject *token = PyContextVar_Set(variable, (PyObject *)mode);
    if (!token)
        Py_CLEAR(mode);
    Py_XDECREF(token);
    return mode;
}

static Mode *current_mode(void)
{
    PyObject *found;
    if (PyContextVar_Get(variable, NULL, &found) < 0)
        return NULL;
    if (found && Py_IS_TYPE(found, &Mode_Type) &&
        ((Mode *)found)->thread == PyThreadState_Get()->id)
        return (Mode *)found;
    Py_XDECREF(found);
    return install_mode((mode_flags){.grad = true}, NULL);
}

int read_mode(mode_flags *flags)
{
    Mode *mode = current_mode();
    if (!mode)
        return -1;
    *flags = mode->flags;
    Py_DECREF(mode);
    return 0;
}

int report_read(PyObject *tensor)
{
    mode_flags flags;
    if (read_mode(&flags) < 0)
        return -1;
    PyObject *result = flags.watched ? call_policy(POLICY_READ, &tensor, 1) : Py_None;
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* No other task runs during a plain call, so it can change the mode in place, which is several
 * times cheaper than setting the variable twice. */
static PyObject *call_in_mode(bool grad, PyObject *function, PyObject *const *args, size_t count,
                              PyObject *keywords)
{
    Mode *mode = current_mode();
    if (!mode)
        return NULL;
    bool before = mode->flags.grad;
    mode->flags.grad = grad;
    PyObject *result = PyObject_Vectorcall(function, args, count, keywords);
    mode->flags.grad = before;

    PyObject *error = PyErr_GetRaisedException();
    Mode *after = current_mode();
    if (after && after->flags.grad != before) /* the call installed a mode of its own */
        Py_SETREF(after, install_mode((mode_flags){before, after->flags.watched}, after->state));
    if (!after)
        Py_CLEAR(result);
    if (error)
        PyErr_SetRaisedException(error);
    Py_XDECREF(after);
    Py_DECREF(mode);
    return result;
}

static PyObject *call_with_grad(PyObject *Py_UNUSED(module), PyObject *const *args,
                                Py_ssize_t count, PyObject *keywords)
{
    if (count < 2)
        return PyErr_Format(PyExc_TypeError, "call_with_grad() needs a flag and a function");
    return call_in_mode(args[0] == Py_True, args[1], args + 2, (size_t)count - 2, keywords);
}

static PyObject *get_mode(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    Mode *mode = current_mode();
    PyObject *state = mode ? Py_NewRef(mode->state ? mode->state : Py_None) : NULL;
    Py_XDECREF(mode);
    return state;
}

static PyObject *set_mode(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (!check_count("set_mode", count, 3))
        return NULL;
    Mode *mode = install_mode((mode_flags){args[0] == Py_True, args[1] == Py_True}, args[2]);
    Py_XDECREF(mode);
    return mode ? Py_None : NULL;
}

static PyObject *is_grad_enabled(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    mode_flags flags;
    return read_mode(&flags) < 0 ? NULL : PyBool_FromLong(flags.grad);
}

PyMethodDef mode_functions[] = {
    {"call_with_grad", AS_METHOD(call_with_grad), METH_FASTCALL | METH_KEYWORDS, NULL},
    {"get_state", get_mode, METH_NOARGS, NULL},
    {"set_mode", AS_METHOD(set_mode), METH_FASTCALL, NULL},
    {"is_grad_enabled", is_grad_enabled, METH_NOARGS,
     "is_grad_enabled()\n--\n\nWhether ops on this thread or task are recorded."},
    {0},
};
